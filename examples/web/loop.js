// A training loop for any step compiled with `autodiff MODEL -o step.onnx --loss ... --optimizer ... --weights inputs`.
import { InferenceSession } from "onnxruntime-web/wasm";
import { PbfReader } from "pbf";
import { decode, zeros } from "./safetensors.js";

export class Trainer {
  /** `model` holds the bytes of step.onnx, and `defaults` those of step.onnx.safetensors. */
  static async create(model, defaults, sessionOptions = {}) {
    const manifest = readManifest(model);
    if (!manifest?.learning_rate) throw new Error("This is not a training step. Compile it with --optimizer.");
    return new Trainer(await InferenceSession.create(model, sessionOptions), manifest, decode(defaults));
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
  evaluate(batch, state = this.state) {
    return this.session.run({ ...this.defaults, ...state, ...batch });
  }

  /** Learns from a batch, and returns its loss. */
  async step(batch) {
    const outputs = await this.evaluate(batch);
    for (const [input, output] of Object.entries(this.manifest.state)) this.state[input] = outputs[output];
    return outputs[this.manifest.loss].data[0];
  }
}

// onnxruntime-web does not expose metadata_props: field 14 of the model, with keys in field 1 and values in 2.
function readManifest(model) {
  const readEntry = (field, entry, pbf) => (entry[field] = pbf.readString());
  const readModel = (field, entries, pbf) => field === 14 && entries.push(pbf.readMessage(readEntry, {}));
  const entry = new PbfReader(model).readFields(readModel, []).find((entry) => entry[1] === "autodiff");
  return entry && JSON.parse(entry[2]);
}
