// Turns pen strokes into an image like the model's training data. A stroke is a list of [x, y] points.
//
// Those digits fill the height of a 32 x 32 bitmap and the middle of its width, in thick ink. Each pixel of
// the 8 x 8 image is the share of a 4 x 4 block that is inked.
export const SIDE = 8;
const BLOCK = 4;
const BITMAP = SIDE * BLOCK;
const DIGIT_WIDTH = 21;
const MOST_STRETCH = 1.3; // A narrow digit is widened, but a 1 must stay narrow.
const INKED_AREA = 330;
const [THINNEST, THICKEST] = [4.5, 9];

const context = new OffscreenCanvas(BITMAP, BITMAP).getContext("2d", { willReadFrequently: true });

/** 64 values, from 0 (no ink) to 1. */
export function rasterise(strokes) {
  const thickness = Math.min(THICKEST, Math.max(THINNEST, INKED_AREA / inkLength(fit(strokes, THINNEST))));
  context.clearRect(0, 0, BITMAP, BITMAP);
  trace(context, fit(strokes, thickness), thickness);
  const { data } = context.getImageData(0, 0, BITMAP, BITMAP);
  const image = new Float32Array(SIDE * SIDE);
  for (let y = 0; y < BITMAP; y++) {
    for (let x = 0; x < BITMAP; x++) {
      const opacity = data[4 * (y * BITMAP + x) + 3] / 255;
      image[Math.floor(y / BLOCK) * SIDE + Math.floor(x / BLOCK)] += opacity / BLOCK ** 2;
    }
  }
  return image;
}

/** The same digit, leaning and tilted a little at random, as the same hand might draw it next time. */
export function vary(strokes) {
  const [lean, tilt] = [0.4 * (Math.random() - 0.5), 0.3 * (Math.random() - 0.5)];
  return strokes.map((stroke) => stroke.map(([x, y]) => [x + lean * y, y + tilt * x]));
}

export function trace(context, strokes, thickness) {
  Object.assign(context, { lineWidth: thickness, lineCap: "round", lineJoin: "round" });
  context.beginPath();
  for (const stroke of strokes) {
    const [x, y] = stroke[0];
    context.moveTo(x - 0.01, y); // A line of no length would leave no dot.
    for (const point of stroke) context.lineTo(...point);
  }
  context.stroke();
}

function fit(strokes, thickness) {
  const [across, down] = [0, 1].map((axis) => extent(strokes.flat().map((point) => point[axis])));
  const yScale = (BITMAP - thickness) / Math.max(down.size, across.size / 2, 1);
  const xScale = Math.min(MOST_STRETCH * yScale, (DIGIT_WIDTH - thickness) / across.size);
  const place = ([x, y]) => [BITMAP / 2 + (x - across.middle) * xScale, BITMAP / 2 + (y - down.middle) * yScale];
  return strokes.map((stroke) => stroke.map(place));
}

function extent(values) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  return { middle: (least + most) / 2, size: most - least };
}

function inkLength(strokes) {
  const segments = (stroke) => stroke.slice(1).map(([x, y], i) => Math.hypot(x - stroke[i][0], y - stroke[i][1]));
  return strokes.flatMap(segments).reduce((sum, length) => sum + length, 0);
}
