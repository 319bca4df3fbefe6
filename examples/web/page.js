// Connects the controls to the trainer.
import { LossChart, recentMean } from "./chart.js";
import { CLASSES, predict, readExamples, sampleBatch } from "./digits.js";
import { Trainer } from "./loop.js";
import { Pad } from "./pad.js";
import { rasterise } from "./raster.js";
import { encode } from "./safetensors.js";
import { fromTemplate, makeTile, markTile, paint, percent, setBar } from "./views.js";

const ROUND = 200; // Steps for one press of Train.
const ASSESS_EVERY = 10;

const $ = (id) => document.getElementById(id);
/** A click handler that takes a double click for one click. */
const singly = (action) => (event) => event.detail > 1 || action();

async function fetchBytes(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`Cannot load ${url}: status ${response.status}.`);
  return response.arrayBuffer();
}

const files = ["step.onnx", "step.onnx.safetensors", "digits_train.safetensors", "digits_held_out.safetensors"];
const [model, defaults, ...data] = await Promise.all(files.map(fetchBytes));
const [bundled, heldOut] = data.map(readExamples);
const trainer = await Trainer.create(model, defaults);
const untrained = trainer.initialState();

const drawings = new Set();
let onPad = null; // The drawing in view. It joins `drawings` once it has a label.
let losses = [];
let stepsLeft = 0;

const chart = new LossChart($("chart"), ROUND);
const pad = new Pad($("pad"), $("cursor"), (strokes) => {
  onPad = strokes.length ? { strokes, image: rasterise(strokes) } : null;
  showPad();
});
const labelButtons = Array.from({ length: CLASSES }, (_, digit) => {
  const button = fromTemplate("label-button");
  button.querySelector("b").textContent = digit;
  button.onclick = () => label(digit);
  return button;
});

async function mistakes(examples, state) {
  const predictions = await predict(trainer, examples, state);
  return examples.filter(({ label }, i) => label !== predictions[i].guess);
}

/** Writes the model's guess under each example that has a tile, and returns how many guesses are right. */
async function grade(examples) {
  const predictions = await predict(trainer, examples);
  examples.forEach(({ tile, label }, i) => tile && markTile(tile, label, predictions[i].guess));
  return examples.filter(({ label }, i) => label === predictions[i].guess).length;
}

async function showPad() {
  const shown = onPad ? [onPad] : [];
  const [[now], [before]] = [await predict(trainer, shown), await predict(trainer, shown, untrained)];
  $("draw").dataset.stage = drawings.has(onPad) ? "labelled" : onPad ? "drawn" : "empty";
  paint($("preview"), onPad?.image ?? []);
  $("guess").textContent = now?.guess ?? "?";
  $("confidence").textContent = now ? `${percent(now.probabilities[now.guess])} sure` : "";
  $("clear").disabled = !onPad;
  labelButtons.forEach((button, digit) => {
    setBar(button, now?.probabilities[digit], before?.probabilities[digit]);
    button.disabled = !onPad;
    button.ariaPressed = onPad?.label === digit;
  });
}

async function showDrawings() {
  const all = [...drawings];
  const [now, before] = [await grade(all), all.length - (await mistakes(all, untrained)).length];
  $("drawn-right").textContent = all.length ? `${now} of ${all.length}` : "–";
  $("drawn-before").textContent = all.length ? `${before} before training` : "none yet";
}

async function assess() {
  $("accuracy").textContent = percent((await grade(heldOut)) / heldOut.length, 1);
  await showDrawings();
  await showPad();
}

function showProgress() {
  chart.show(losses);
  $("learn").classList.toggle("started", losses.length > 0);
  $("loss").textContent = losses.length ? recentMean(losses).toFixed(3) : "–";
  $("steps").textContent = `after ${losses.length} ${losses.length === 1 ? "step" : "steps"}`;
  $("train").textContent = stepsLeft ? "Stop" : losses.length ? "Train more" : "Train";
  $("reset").disabled = $("download").disabled = losses.length === 0;
}

async function label(digit) {
  if (!onPad) return;
  const drawing = onPad;
  drawing.label = digit;
  if (!drawings.has(drawing)) {
    drawings.add(drawing);
    drawing.tile = makeTile("drawing-tile", drawing);
    drawing.tile.querySelector("button").onclick = singly(() => remove(drawing));
    $("drawings").append(drawing.tile);
  }
  pad.finish();
  await assess();
}

async function remove(drawing) {
  drawings.delete(drawing);
  (drawing.tile.nextElementSibling?.querySelector("button") ?? $("train")).focus({ preventScroll: true });
  drawing.tile.remove();
  if (drawing === onPad) pad.clear();
  await showDrawings();
}

async function train() {
  stepsLeft = ROUND;
  try {
    while (stepsLeft > 0) {
      stepsLeft--;
      const loss = await trainer.step(sampleBatch(bundled, [...drawings]));
      if (!Number.isFinite(loss)) throw new Error("The loss is no longer finite. Reset the model.");
      losses.push(loss);
      if (losses.length % ASSESS_EVERY === 0) await assess();
      showProgress();
      await new Promise(requestAnimationFrame); // One step a frame, so that the curve can be watched.
    }
  } finally {
    stepsLeft = 0;
    await assess();
    showProgress();
  }
}

async function reset() {
  [stepsLeft, losses, trainer.state] = [0, [], trainer.initialState()];
  $("error").hidden = true;
  $("train").focus();
  await assess();
  showProgress();
}

function download() {
  const link = Object.assign(document.createElement("a"), { download: "state.safetensors" });
  link.href = URL.createObjectURL(encode(trainer.state));
  link.click();
  URL.revokeObjectURL(link.href);
}

function pressKey({ key, ctrlKey, altKey, metaKey }) {
  if (ctrlKey || altKey || metaKey) return;
  if (/^\d$/.test(key)) label(Number(key));
  if (key === "Escape") pad.clear();
}

async function showFirstMistakes() {
  const missed = await mistakes(heldOut, untrained);
  for (const example of missed) example.tile = makeTile("tile", example);
  $("mistakes").append(...missed.map(({ tile }) => tile));
  $("accuracy-before").textContent = `${percent(1 - missed.length / heldOut.length, 1)} before training`;
}

$("labels").append(...labelButtons);
$("clear").onclick = () => pad.clear();
$("train").onclick = singly(() => (stepsLeft ? (stepsLeft = 0) : train()));
$("reset").onclick = reset;
$("download").onclick = download;
addEventListener("keydown", pressKey);
await showFirstMistakes();
await assess();
showProgress();
$("progress").textContent = "Press Train to watch the loss fall.";
$("train").disabled = false;
