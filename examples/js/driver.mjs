// Drives any ort-optim graph with onnxruntime-web, from the contract in its metadata.
// Nothing here is particular to Node. The contract is described in docs/graphs.md.

import * as ort from "onnxruntime-web";

const ARRAYS = { float32: Float32Array, int32: Int32Array, int64: BigInt64Array };
const CAUSES = [
  "the step is below 1",
  "the loss scale is not positive and finite",
  "an index is out of range",
  "the offsets are wrong",
  "a rate or momentum is out of range",
  "a value is not finite",
  "a square overflows",
  "the global norm overflows",
];

export class Stepper {
  /** `graph` is the bytes of an .onnx file, and `weights` has a tensor for each weight input. */
  static async create(graph, weights) {
    return new Stepper(await ort.InferenceSession.create(graph), readContract(graph), weights);
  }

  constructor(session, contract, weights) {
    this.session = session;
    this.contract = contract;
    this.stepCount = 0;
    this.tensors = { ...weights }; // Every input that lasts from step to step, by name.
    for (const parameter of contract.parameters) {
      for (const slot of Object.values(parameter.state)) {
        this.tensors[slot.input] = initialState(slot, weights[parameter.weights.input]);
      }
    }
    for (const group of contract.groups) {
      // A schedule is not run here: the caller then sets the rate before each step.
      if (typeof group.learning_rate === "number") {
        this.#set(group.inputs.learning_rate, group.learning_rate);
      }
      this.#set(group.inputs.momentum, group.momentum);
    }
    this.#set(contract.inputs.seed, 0);
    this.#set(contract.inputs.loss_scale, 1);
  }

  setLearningRate(rate, group = 0) {
    this.#set(this.contract.groups[group].inputs.learning_rate, rate);
  }

  /** Takes nested arrays by input name: gradients, or a batch. Returns the graph's outputs. */
  async step(inputs) {
    this.#set(this.contract.inputs.step, this.stepCount + 1);
    const feeds = { ...this.tensors };
    for (const [name, values] of Object.entries(inputs)) feeds[name] = this.#tensor(name, values);
    const outputs = await this.session.run(feeds);

    const status = Number(outputs[this.contract.status].data[0]);
    if (status !== 0) {
      const check = Math.floor(status / 100) - this.contract.parameters.length - 1;
      const own = status % 100 === 3 && this.contract.training?.refusals?.[check];
      throw new Error(`step refused with status ${status}: ${own || CAUSES[(status % 100) - 1]}`);
    }
    for (const { weights, state } of this.contract.parameters) {
      for (const { input, output } of [weights, ...Object.values(state)]) {
        this.tensors[input] = outputs[output];
      }
    }
    for (const { input, output } of this.contract.training?.statistics ?? []) {
      this.tensors[input] = outputs[output];
    }
    this.stepCount += 1;
    return outputs;
  }

  #set(name, value) {
    if (name !== undefined) this.tensors[name] = this.#tensor(name, value);
  }

  #tensor(name, values) {
    const declared = this.session.inputMetadata.find((input) => input.name === name);
    if (!declared) throw new Error(`the graph has no input '${name}'`);
    return tensor(declared.type, values);
  }
}

/** A tensor from a number or from nested arrays. */
export function tensor(type, values) {
  const dims = [];
  for (let level = values; Array.isArray(level); level = level[0]) dims.push(level.length);
  const flat = [values].flat(Infinity);
  return new ort.Tensor(type, arrayType(type).from(flat, elementType(type)), dims);
}

/** The tensors of a safetensors file, by name. */
export function readWeights(bytes) {
  const { buffer } = new Uint8Array(bytes);
  const start = 8 + Number(new DataView(buffer).getBigUint64(0, true));
  const { __metadata__, ...header } = JSON.parse(new TextDecoder().decode(buffer.slice(8, start)));
  const weights = {};
  for (const [name, { dtype, shape, data_offsets }] of Object.entries(header)) {
    const type = { F32: "float32", I32: "int32", I64: "int64" }[dtype] ?? dtype;
    const data = buffer.slice(...data_offsets.map((offset) => start + offset));
    weights[name] = new ort.Tensor(type, new (arrayType(type))(data), shape);
  }
  return weights;
}

function initialState({ dtype, shape, initial }, weights) {
  const dims = weights.dims.slice(0, shape.length); // The weights' shape, or just their rows.
  const data = new (arrayType(dtype))(dims.reduce((count, size) => count * size, 1));
  if (initial === "weights") data.set(weights.data);
  else data.fill(elementType(dtype)(initial));
  return new ort.Tensor(dtype, data, dims);
}

function arrayType(type) {
  if (!(type in ARRAYS)) throw new Error(`this example does not handle ${type} tensors`);
  return ARRAYS[type];
}

function elementType(type) {
  return type === "int64" ? BigInt : Number;
}

// onnxruntime-web does not expose a model's metadata, so it is read from the file: field 14 of
// the model holds entries whose field 1 is the key and field 2 the value.
function readContract(graph) {
  const text = (message, field) => new TextDecoder().decode(protobufFields(message, field)[0]);
  const entry = protobufFields(graph, 14).find((entry) => text(entry, 1) === "ort_optim");
  if (!entry) throw new Error("not an ort-optim graph");
  const contract = JSON.parse(text(entry, 2));
  if (contract.version !== 1) throw new Error(`unknown contract version ${contract.version}`);
  return contract;
}

// Each occurrence of one field, in a message that has only integers and sized fields.
function protobufFields(bytes, field) {
  let at = 0;
  const varint = () => {
    let value = 0;
    for (let scale = 1; ; scale *= 128) {
      const byte = bytes[at++];
      value += (byte & 127) * scale;
      if (!(byte & 128)) return value;
    }
  };
  const found = [];
  while (at < bytes.length) {
    const [tag, size] = [varint(), varint()];
    if ((tag & 7) !== 2) continue;
    if (tag >> 3 === field) found.push(bytes.subarray(at, at + size));
    at += size;
  }
  return found;
}
