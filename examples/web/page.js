// Connects the controls to the trainer.
import { fetchBytes, startTrainer } from "./backend.js";
import { LossChart, recentMean } from "./chart.js";
import { CLASSES, predict, readExamples, sampleBatch } from "./digits.js";
import { Pad } from "./pad.js";
import { rasterise } from "./raster.js";
import { encode } from "./safetensors.js";
import { fromTemplate, makeTile, markTile, paint, percent, setBar } from "./views.js";

const ROUND = 200; // Steps for one press of Train.
const ASSESS_EVERY = 10;

const $ = (id) => document.getElementById(id);
/** A click handler that takes a double click for one click. */
const singly = (action) => (event) => event.detail > 1 || action();

const files = ["digits_train.safetensors", "digits_held_out.safetensors"];
const [bundled, heldOut] = (await Promise.all(files.map(fetchBytes))).map(readExamples);
const { trainer, backend } = await startTrainer(sampleBatch(bundled, []));
const untrained = trainer.initialState();

const drawings = new Set();
let onPad = null; // The drawing in view. It joins `drawings` once it has a label.
let losses = [];
let stepsLeft = 0;
let training = null; // The round of steps that is under way, as a promise.
let reading = false; // Whether the model is busy with the pad.
let stale = false; // Whether the pad or the model has changed since it began.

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
  $("draw").dataset.stage = drawings.has(onPad) ? "labelled" : onPad ? "drawn" : "empty";
  paint($("preview"), onPad?.image ?? []);
  $("clear").disabled = !onPad;
  labelButtons.forEach((button, digit) => {
    button.disabled = !onPad;
    button.ariaPressed = onPad?.label === digit;
  });
  await showGuess();
}

/** A pen can move faster than a GPU answers, so the drawings in between are skipped. */
async function showGuess() {
  stale = reading;
  if (reading) return;
  reading = true;
  const shown = onPad;
  const guesses = [trainer.state, untrained].map((state) => predict(trainer, shown ? [shown] : [], state));
  const [[now], [before]] = await Promise.all(guesses).finally(() => (reading = false));
  $("guess").textContent = now?.guess ?? "?";
  $("confidence").textContent = now ? `${percent(now.probabilities[now.guess])} sure` : "";
  labelButtons.forEach((button, digit) => setBar(button, now?.probabilities[digit], before?.probabilities[digit]));
  if (stale) await showGuess();
}

async function showDrawings() {
  const all = [...drawings];
  const [now, missed] = await Promise.all([grade(all), mistakes(all, untrained)]);
  if (all.length !== drawings.size) return; // A later call has the right count.
  $("drawn-right").textContent = all.length ? `${now} of ${all.length}` : "–";
  $("drawn-before").textContent = all.length ? `${all.length - missed.length} before training` : "none yet";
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
  await Promise.all([showPad(), showDrawings()]);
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
  showProgress();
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

function trainOrStop() {
  if (training) stepsLeft = 0;
  else training = train().finally(() => (training = null));
}

async function reset() {
  stepsLeft = 0;
  await training;
  [losses, trainer.state] = [[], trainer.initialState()];
  $("error").hidden = true;
  $("train").focus();
  await assess();
  showProgress();
}

async function download() {
  const link = Object.assign(document.createElement("a"), { download: "state.safetensors" });
  link.href = URL.createObjectURL(encode(await trainer.readState()));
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

$("backend").textContent = `on ${backend}`;
$("labels").append(...labelButtons);
$("clear").onclick = () => pad.clear();
$("train").onclick = singly(trainOrStop);
$("reset").onclick = reset;
$("download").onclick = download;
addEventListener("keydown", pressKey);
await showFirstMistakes();
await assess();
showProgress();
$("progress").textContent = "Press Train to watch the loss fall.";
$("train").disabled = false;
