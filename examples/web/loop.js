// A training loop for any step compiled with `autodiff MODEL -o step.onnx --loss ... --optimizer ... --weights inputs`.
import { PbfReader } from "pbf";
import { decode, zeros } from "./safetensors.js";

export class Trainer {
  #latest = []; // The state that the last step made. No garbage collector frees it on a GPU.

  /** `model` holds the bytes of step.onnx, and `defaults` those of step.onnx.safetensors. */
  static async create(model, defaults, sessionOptions = {}) {
    const manifest = readManifest(model);
    if (!manifest?.learning_rate) throw new Error("This is not a training step. Compile it with --optimizer.");
    const gpu = sessionOptions.executionProviders?.some((provider) => (provider.name ?? provider) === "webgpu");
    const { InferenceSession } = await (gpu ? import("onnxruntime-web/webgpu") : import("onnxruntime-web/wasm"));
    const options = { ...(gpu && { preferredOutputLocation: stateOnGpu(manifest) }), ...sessionOptions };
    return new Trainer(await inTurn(() => InferenceSession.create(model, options)), manifest, decode(defaults));
  }

  constructor(session, manifest, defaults) {
    this.session = session;
    this.manifest = manifest;
    this.defaults = defaults;
    this.state = this.initialState();
  }

  /** The weights have defaults. Other state starts as zeros. */
  initialState() {
    const inputs = this.session.inputMetadata.filter(({ name }) => name in this.manifest.state);
    return Object.fromEntries(inputs.map(({ name, type, shape }) => [name, this.defaults[name] ?? zeros(type, shape)]));
  }

  /** Every output for a batch, which has a tensor for each input and target. Nothing is learnt. */
  async evaluate(batch, state = this.state) {
    const outputs = await inTurn(() => this.session.run({ ...this.defaults, ...state, ...batch }));
    free(Object.values(this.manifest.state).map((output) => outputs[output]));
    return outputs;
  }

  /** Learns from a batch, and returns its loss. */
  step(batch) {
    const { state } = this; // A state that is assigned while this step runs stays as it is.
    return inTurn(async () => {
      const outputs = await this.session.run({ ...this.defaults, ...state, ...batch });
      for (const [input, output] of Object.entries(this.manifest.state)) state[input] = outputs[output];
      free(this.#latest);
      this.#latest = Object.values(this.manifest.state).map((output) => outputs[output]);
      return outputs[this.manifest.loss].data[0];
    });
  }

  /** The state in main memory, where later steps leave it alone. */
  readState() {
    const { state } = this;
    return inTurn(async () => {
      await Promise.all(Object.values(state).map((tensor) => tensor.getData(true)));
      return { ...state };
    });
  }
}

// On WebGPU a call returns to the event loop midway, and the runtime cannot take another until it ends.
let queue = Promise.resolve();
function inTurn(job) {
  const result = queue.then(job);
  queue = result.catch(() => {});
  return result;
}

// The optimizer's counters stay behind, because the CPU computes them.
function stateOnGpu({ state, update }) {
  const large = Object.keys(state).filter((input) => !Object.values(update.scalars).includes(input));
  return Object.fromEntries(large.map((input) => [state[input], "gpu-buffer"]));
}

function free(tensors) {
  for (const tensor of tensors) if (tensor.location === "gpu-buffer") tensor.dispose();
}

// onnxruntime-web does not expose metadata_props: field 14 of the model, with keys in field 1 and values in 2.
function readManifest(model) {
  const readEntry = (field, entry, pbf) => (entry[field] = pbf.readString());
  const readModel = (field, entries, pbf) => field === 14 && entries.push(pbf.readMessage(readEntry, {}));
  const entry = new PbfReader(model).readFields(readModel, []).find((entry) => entry[1] === "autodiff");
  return entry && JSON.parse(entry[2]);
}
