// Runs one trial on onnxruntime-web's wasm backend: node on_web.mjs TRIAL_FOLDER
// It is copied beside the browser example's safetensors.js and npm packages.

import { readFileSync, writeFileSync } from "node:fs";
import path from "node:path";
import { InferenceSession, env } from "onnxruntime-web/wasm";
import { decode, encode } from "./safetensors.js";

const inFolder = (name) => path.join(process.argv[2], name);
env.wasm.numThreads = 1;
env.logLevel = "fatal";
// This build is made for browsers, and would fetch its binary.
env.wasm.wasmBinary = readFileSync(new URL(import.meta.resolve("onnxruntime-web/ort-wasm-simd-threaded.wasm")));

async function run({ model, data, runs, state }) {
  const session = await InferenceSession.create(readFileSync(model), {
    logSeverityLevel: 4,
    externalData: data.map((file) => ({ path: path.relative(path.dirname(model), file), data: readFileSync(file) })),
  });
  const carried = {};
  for (let i = 0; i < runs; i++) {
    const feeds = decode(new Uint8Array(readFileSync(inFolder(`in${i}.safetensors`))).buffer);
    const results = await session.run({ ...feeds, ...carried });
    writeFileSync(inFolder(`out${i}.safetensors`), new Uint8Array(await encode(results).arrayBuffer()));
    for (const [input, output] of Object.entries(state)) carried[input] = results[output];
  }
}

try {
  await run(JSON.parse(readFileSync(inFolder("trial.json"))));
} catch (error) {
  console.error(String(error.message ?? error).replace(/\s+/g, " "));
  process.exitCode = 1;
}
