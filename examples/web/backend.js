// Loads the training step: on WebGPU where that works, and otherwise on WebAssembly.
import { Trainer } from "./loop.js";

export async function fetchBytes(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`Cannot load ${url}: status ${response.status}.`);
  return response.arrayBuffer();
}

/** A trainer, and the name of its backend. `batch` is for a trial, since some faults of a GPU show only in a run. */
export async function startTrainer(batch) {
  let backend = "WebAssembly";
  try {
    if (!new URLSearchParams(location.search).has("wasm") && (await navigator.gpu?.requestAdapter())) {
      const trainer = await load("step.gpu.onnx", { executionProviders: ["webgpu"], logSeverityLevel: 3 });
      await trainer.evaluate(batch);
      return { trainer, backend: "WebGPU" };
    }
  } catch (error) {
    console.warn("WebGPU did not start.", error);
    backend += " (WebGPU failed)";
  }
  return { trainer: await load("step.onnx"), backend };
}

async function load(url, options) {
  const [model, defaults] = await Promise.all([url, `${url}.safetensors`].map(fetchBytes));
  return Trainer.create(model, defaults, options);
}
