// All that is particular to the digit model. An example is an `image` of 64 values and a `label`.
import { Tensor } from "onnxruntime-web/wasm";
import { rasterise, SIDE, vary } from "./raster.js";
import { decode } from "./safetensors.js";

export const CLASSES = 10;
const BATCH_SIZE = 64;
const DRAWN_PER_BATCH = 12;
const DRAWS_PER_DRAWING = 2;

export function readExamples(buffer) {
  const { image, logits_target } = decode(buffer);
  return Array.from(logits_target.data, (label, i) => ({ image: row(image, i), label: Number(label) }));
}

/** Mostly bundled examples, so that a few drawings do not make the model forget the other digits. */
export function sampleBatch(bundled, drawings) {
  const count = Math.min(DRAWN_PER_BATCH, DRAWS_PER_DRAWING * drawings.length);
  const drawn = sample(drawings, count).map(({ strokes, label }) => ({ image: rasterise(vary(strokes)), label }));
  return toBatch([...drawn, ...sample(bundled, BATCH_SIZE - count)]);
}

/** For each example: the probability of each class, and the most likely one as `guess`. */
export async function predict(trainer, examples, state) {
  if (examples.length === 0) return [];
  const { logits } = await trainer.evaluate(toBatch(examples), state);
  return examples.map((_, i) => {
    const probabilities = softmax([...row(logits, i)]);
    return { probabilities, guess: probabilities.indexOf(Math.max(...probabilities)) };
  });
}

function toBatch(examples) {
  const images = new Float32Array(examples.length * SIDE * SIDE);
  examples.forEach(({ image }, i) => images.set(image, i * image.length));
  // The step always takes labels, though its logits do not depend on them.
  const labels = BigInt64Array.from(examples, ({ label }) => BigInt(label ?? 0));
  return { image: new Tensor(images, [examples.length, 1, SIDE, SIDE]), logits_target: new Tensor(labels) };
}

function row({ data, size, dims }, i) {
  const length = size / dims[0];
  return data.subarray(i * length, (i + 1) * length);
}

function sample(items, count) {
  return Array.from({ length: count }, () => items[Math.floor(Math.random() * items.length)]);
}

function softmax(logits) {
  const largest = Math.max(...logits);
  const powers = logits.map((logit) => Math.exp(logit - largest));
  const total = powers.reduce((sum, power) => sum + power);
  return powers.map((power) => power / total);
}
