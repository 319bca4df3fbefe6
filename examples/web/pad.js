// A canvas to draw on with a mouse, a pen, a finger or the keyboard.
import { trace } from "./raster.js";

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const KEY_STEPS = 14; // From one edge to the other.
const NIB = 1 / 18; // Of the width.

export class Pad {
  strokes = [];
  #down = false;
  #finished = false;

  /** `cursor` is the element that marks where the keyboard's pen is. */
  constructor(canvas, cursor, onChange) {
    Object.assign(this, { canvas, cursor, onChange });
    this.position = [canvas.width / 2, canvas.height / 2];
    canvas.onpointerdown = (event) => {
      if (!event.isPrimary || event.button !== 0) return;
      canvas.setPointerCapture(event.pointerId);
      this.#lower(this.#locate(event));
    };
    canvas.onpointermove = (event) => {
      if (canvas.hasPointerCapture(event.pointerId)) this.#move(this.#locate(event));
    };
    canvas.onlostpointercapture = canvas.onblur = () => this.#setDown(false);
    canvas.onmousedown = (event) => event.preventDefault(); // Focus would bring up the keyboard's pen.
    // Despite `touch-action: none`, Chromium takes a quick stroke for a fling, and the next tap only stops that.
    canvas.addEventListener("touchmove", (event) => event.preventDefault(), { passive: false });
    canvas.onkeydown = (event) => this.#press(event);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#paint());
  }

  /** Keeps the digit in view until the next stroke starts another. */
  finish() {
    this.#finished = true;
    this.#setDown(false);
  }

  clear() {
    this.strokes = [];
    this.#setDown(false);
    this.#changed();
  }

  #locate({ offsetX, offsetY }) {
    const scale = this.canvas.width / this.canvas.clientWidth;
    return [offsetX * scale, offsetY * scale];
  }

  #press(event) {
    if (event.key in ARROWS) {
      const step = this.canvas.width / KEY_STEPS;
      this.#move(this.position.map((value, axis) => value + step * ARROWS[event.key][axis]));
    } else if (event.key !== " ") return;
    else if (this.#down) this.#setDown(false);
    else this.#lower(this.position);
    event.preventDefault();
  }

  #lower(position) {
    if (this.#finished) this.strokes = [];
    this.#finished = false;
    this.strokes.push([]);
    this.#setDown(true);
    this.#move(position);
  }

  #setDown(down) {
    this.#down = down;
    this.cursor.classList.toggle("down", down);
  }

  #move(position) {
    const side = this.canvas.width;
    this.position = position.map((value) => Math.min(side, Math.max(0, value)));
    [this.cursor.style.left, this.cursor.style.top] = this.position.map((value) => `${(100 * value) / side}%`);
    if (!this.#down) return;
    this.strokes.at(-1).push(this.position);
    this.#changed();
  }

  #changed() {
    this.#paint();
    this.onChange(this.strokes);
  }

  #paint() {
    const context = this.canvas.getContext("2d");
    context.clearRect(0, 0, this.canvas.width, this.canvas.height);
    context.strokeStyle = getComputedStyle(this.canvas).color;
    trace(context, this.strokes, NIB * this.canvas.width);
  }
}
