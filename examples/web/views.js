// Pictures of examples, and of what the model makes of them.
import { SIDE } from "./raster.js";

export function fromTemplate(id) {
  return document.getElementById(id).content.firstElementChild.cloneNode(true);
}

/** Black ink on a clear 8 x 8 canvas. The style sheet inverts it in dark mode. */
export function paint(canvas, image) {
  const pixels = new ImageData(SIDE, SIDE);
  image.forEach((ink, i) => (pixels.data[4 * i + 3] = 255 * ink));
  canvas.getContext("2d").putImageData(pixels, 0, 0);
}

export function makeTile(template, { image }) {
  const tile = fromTemplate(template);
  paint(tile.querySelector("canvas"), image);
  return tile;
}

export function markTile(tile, label, guess) {
  const right = guess === label;
  tile.classList.toggle("right", right);
  tile.querySelector(".verdict").textContent = right ? `✓ ${label}` : `${guess}, not ${label}`;
}

/** One class's probability, now and before training. */
export function setBar(button, now = 0, before = 0) {
  button.style.setProperty("--now", now);
  button.style.setProperty("--before", before);
}

export function percent(share, decimals = 0) {
  return `${(100 * share).toFixed(decimals)}%`;
}
