// Run a bundle's graphs. Each reads and writes values by the keys that the manifest gives.

import { Compaction } from "./tables.js";
import { asFloats, bytesOf, viewed, widened } from "./values.js";
import { DeviceCopies } from "./webgpu.js";

/**
 * @typedef {import("./values.js").Value} Value
 * @typedef {(key: string) => Value | undefined} Values
 * @typedef {object} Results
 * @property {Map<string, Value>} values
 * @property {Map<string, Compaction>} tables
 * @property {Map<string, any>} onDevice The new weights and state that are in WebGPU's memory.
 */

export const FROZEN = "frozen.bin";

/**
 * The latest opening of a session. onnxruntime-web has one map of external files, which each
 * opening fills and clears, so all trainers take turns.
 * @type {Promise<unknown>}
 */
let opening = Promise.resolve();

export class Graphs {
  /** @type {Map<string, any>} */
  #sessions = new Map();
  /** They outlast their successors' opening, since the last session takes the device with it. */
  #spoilt = /** @type {any[]} */ ([]);
  #ort;
  #manifest;
  #files;
  #onGpu;

  /**
   * @param {any} ort @param {any} manifest @param {Map<string, Uint8Array>} files
   * @param {string} kind That of the graphs to train with: "web" or "webgpu".
   */
  constructor(ort, manifest, files, kind) {
    this.roles = manifest.graphs[kind];
    this.schedule = this.roles.schedule ?? manifest.schedule;
    this.copies = new DeviceCopies(ort);
    this.#onGpu = new Set(kind === "webgpu" ? Object.values(this.roles) : []);
    this.#onGpu.delete(this.schedule);
    this.#ort = ort;
    this.#manifest = manifest;
    this.#files = files;
  }

  /**
   * It changes no value. `sweeps` tells the tables of which a step needs every row.
   * @param {any} graph @param {Values} given @param {(name: string) => boolean} [sweeps]
   * @returns {Promise<Results>}
   */
  async run(graph, given, sweeps) {
    const found = graph.ids ? (await this.run(graph.ids, given)).values : new Map();
    /** @param {string} key */
    const valueOf = (key) => {
      const value = found.get(key) ?? given(key);
      if (!value) throw new Error(`input '${key.replace(/^data\//, "")}' is missing`);
      return value;
    };
    const tables = new Map();
    for (const [name, { padding, rows }] of Object.entries(graph.tables)) {
      const { shape } = given(`params/${name}`) ?? valueOf(`buffers/${name}`);
      const table = new Compaction(name, shape[0], padding);
      for (const [to, from] of Object.entries(rows)) found.set(to, table.numbered(valueOf(from)));
      table.finish(sweeps?.(name) ?? false);
      tables.set(name, table);
    }
    const session = await this.open(graph);
    /** @type {Record<string, any>} */
    const feeds = Object.create(null);
    for (const [input, key] of Object.entries(graph.inputs)) {
      if (key.startsWith("held/")) {
        const rows = BigInt64Array.from(tables.get(key.slice("held/".length)).rows, BigInt);
        found.set(key, { dtype: "int64", shape: [rows.length], data: rows });
      }
      if (this.#staysOnGpu(graph, key)) {
        feeds[input] = await this.copies.tensor(valueOf(key));
        continue;
      }
      const table = tables.get(this.#manifest.tensors[key]?.name);
      const value = table ? table.gather(valueOf(key)) : valueOf(key);
      const fed = value.dtype === "bfloat16" ? widened(value) : value;
      feeds[input] = this.tensor({ ...fed, data: this.#lent(fed.data) });
    }

    const outputs = await session
      .run(feeds, { logSeverityLevel: 4 })
      .catch((/** @type {any} */ error) => {
        // After a failure, a session with outputs on the device would read the same inputs again.
        if (this.#onGpu.has(graph) && this.#sessions.delete(graph.file)) this.#spoilt.push(session);
        throw this.#explained(error);
      });
    const [values, onDevice] = [new Map(), new Map()];
    for (const [output, key] of Object.entries(graph.outputs)) {
      if (this.#staysOnGpu(graph, key)) {
        onDevice.set(key, outputs[output]);
        continue;
      }
      const { type, dims, data } = outputs[output];
      const value = viewed(type, [...dims], bytesOf(data));
      values.set(key, asFloats(value, this.#manifest.tensors[key]?.dtype ?? type));
    }
    return { values, tables, onDevice };
  }

  /** @param {any} graph @param {string} key */
  #staysOnGpu(graph, key) {
    const tensor = this.#onGpu.has(graph) && this.#manifest.tensors[key];
    if (!tensor || key.startsWith("pending/")) return false;
    return !Object.hasOwn(graph.tables, tensor.name) && DeviceCopies.holds(tensor);
  }

  /** A proxy worker takes away the memory that it is sent, so it gets a copy. @param {any} array */
  #lent(array) {
    return this.#ort.env?.wasm?.proxy ? array.slice() : array;
  }

  /** @param {Value} value */
  tensor({ dtype, shape, data }) {
    return new this.#ort.Tensor(dtype, data, shape);
  }

  /** Each holds its own copy of the frozen weights, so none opens before it is needed. @param {any} graph */
  async open(graph) {
    const { file, frozen, outputs, on_host: forceCpuNodeNames } = graph;
    if (!this.#sessions.has(file)) {
      const kept = Object.keys(outputs).filter((name) => this.#staysOnGpu(graph, outputs[name]));
      const onGpu = this.#onGpu.has(graph) && {
        executionProviders: [{ name: "webgpu", preferredLayout: "NCHW", forceCpuNodeNames }],
        preferredOutputLocation: Object.fromEntries(kept.map((name) => [name, "gpu-buffer"])),
        executionMode: "sequential",
        // The latter renames nodes, which those names go by.
        extra: { optimization: { disable_specified_optimizers: "Pad_Fusion;ReshapeFusion" } },
      };
      const options = {
        executionProviders: ["cpu"],
        logSeverityLevel: 4,
        // Nodes still run one at a time. Otherwise ORT compares each value with all earlier ones,
        // for memory to share, which takes minutes for a language model.
        executionMode: "parallel",
        externalData: frozen ? [{ path: FROZEN, data: this.#files.get(FROZEN) }] : undefined,
        // It moves a Pad's zeros into a pool's own padding, which a pool may leave out.
        extra: { optimization: { disable_specified_optimizers: "Pad_Fusion" } },
        ...onGpu,
      };
      const model = this.#lent(this.#files.get(file));
      const session = opening.then(() => this.#ort.InferenceSession.create(model, options));
      opening = session.catch(() => {});
      this.#sessions.set(file, await session);
      if (onGpu && this.#spoilt.length) {
        await this.copies.evict(); // A session's outputs must not outlive it.
        for (const old of this.#spoilt.splice(0)) await old.release();
      }
    }
    return this.#sessions.get(file);
  }

  /** After a frozen tensor has been replaced. Only sessions on the CPU hold copies of those. */
  async refresh() {
    if (!this.#onGpu.size) await this.release();
  }

  async release() {
    this.copies.release();
    const sessions = [...this.#sessions.values(), ...this.#spoilt.splice(0)];
    this.#sessions.clear();
    for (const session of sessions) await session.release();
  }

  /** @param {any} cause */
  #explained(cause) {
    const message = String(cause?.message);
    if (/alloc|memory/i.test(message)) {
      const advice =
        "write the bundle with recompute=True, or with accumulate= for smaller batches";
      return new Error(`there is not enough memory for this batch; ${advice}`, { cause });
    }
    if (!/OrtRun|Non-zero status code/.test(message)) return cause;
    const node = /.* node\. Name:'(.*?)' Status Message: /s.exec(message)?.[1] ?? "";
    const index = /(?:out of data bounds, idx=|invalid index found, index = )(-?\d+)/.exec(message);
    if (index && node.includes(" must ")) return new RangeError(node, { cause });
    const { lookups } = this.#manifest;
    const where = Object.hasOwn(lookups, node) ? `'${lookups[node]}'` : `node '${node}'`;
    if (index) return new RangeError(`index ${index[1]} is out of range for ${where}`, { cause });
    // A graph holds its labels to their shape by a Reshape to -2.
    const reason = /less than -1, got -2/.test(message)
      ? "a target or a sample weight does not have the shape that the prediction needs"
      : message.replace(/^.*?ERROR_MESSAGE: /s, "");
    return new Error(`the batch does not fit the model: ${reason}`, { cause });
  }
}
