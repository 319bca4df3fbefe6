// Runs one trial on onnxruntime-web's wasm backend: node on_web.mjs NPM_FOLDER TRIAL_FOLDER

import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import path from "node:path";
import { readTensors, writeTensors } from "./safetensors.mjs";

const [packages, folder] = process.argv.slice(2);
const ort = createRequire(path.join(packages, "package.json"))("onnxruntime-web");
ort.env.wasm.numThreads = 1;
ort.env.logLevel = "fatal";

async function run({ model, data, runs, state }) {
  const session = await ort.InferenceSession.create(readFileSync(model), {
    executionProviders: ["wasm"],
    logSeverityLevel: 4,
    externalData: data.map((file) => ({ path: path.relative(path.dirname(model), file), data: readFileSync(file) })),
  });
  const carried = {};
  for (let i = 0; i < runs; i++) {
    const feeds = readTensors(path.join(folder, `in${i}.safetensors`), ort.Tensor);
    const results = await session.run({ ...feeds, ...carried });
    writeTensors(path.join(folder, `out${i}.safetensors`), results);
    for (const [input, output] of Object.entries(state)) carried[input] = results[output];
  }
}

try {
  await run(JSON.parse(readFileSync(path.join(folder, "trial.json"))));
} catch (error) {
  console.error(String(error.message ?? error).replace(/\s+/g, " "));
  process.exitCode = 1;
}
