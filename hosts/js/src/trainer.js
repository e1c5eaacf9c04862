// The calls of `index.d.ts`. Nothing changes until a graph has accepted the step.

import { batchValues, inputValues, isEmpty } from "./batches.js";
import { readBundle } from "./bundle.js";
import { readCheckpoint, wellFormed, writeCheckpoint } from "./checkpoint.js";
import { FROZEN, Graphs } from "./graphs.js";
import { matchProgress, matchTensors } from "./matching.js";
import { asFloats, bytesOf, conformed, joined, scalar, viewed, widened, zeros } from "./values.js";
import { requireAdapter } from "./webgpu.js";

/**
 * @typedef {import("./values.js").Value} Value
 * @typedef {import("./matching.js").Progress} Progress
 * @typedef {import("./graphs.js").Results} Results
 * @typedef {import("./index.js").Trainer} Declared
 */

// A status is 100 times a number, plus its cause. From this cause on, `nonfinite` governs it.
const [STATUS_BASE, FIRST_SKIPPABLE] = [100, 5];

/** The smallest build of ONNX Runtime that serves. @param {string} device */
function runtime(device) {
  if (device === "webgpu") return import("onnxruntime-web/webgpu");
  const inNode = globalThis.process?.versions?.node && !globalThis.document;
  return inNode ? import("onnxruntime-web") : import("onnxruntime-web/wasm");
}

/** @implements {Declared} */
export class Trainer {
  /** The weights and the state, by their keys in a checkpoint. @type {Map<string, Value>} */
  #tensors = new Map();
  /** The frozen tensors that differ from the model's, so that checkpoints hold them. */
  #replaced = new Set();
  /** What the schedules give the next step. @type {Map<string, Value>} */
  #scheduled = new Map();
  /** @type {Progress} */
  #progress;
  /** @type {Promise<unknown>} */
  #queue = Promise.resolve();
  #closed = false;
  #warned = false;
  #damaged = false;
  #manifest;
  #graphs;
  #template;

  /** @param {any} bundle @param {{ ort?: unknown, device?: string }} [options] */
  static async open(bundle, { ort, device = "cpu" } = {}) {
    if (device !== "cpu" && device !== "webgpu") {
      throw new RangeError(`device must be "cpu" or "webgpu", got ${device}`);
    }
    if (device === "webgpu") await requireAdapter();
    const kind = device === "cpu" ? "web" : device;
    const [manifest, files] = await readBundle(bundle, kind);
    const start = await readCheckpoint(/** @type {Uint8Array} */ (files.get(manifest.start)));
    files.delete(manifest.start);
    const trainer = new Trainer(ort ?? (await runtime(device)), manifest, files, kind);
    await trainer.#take(start, start.metadata.weights_only ?? false);
    return trainer;
  }

  /** @param {unknown} ort @param {any} manifest @param {Map<string, any>} files @param {string} kind */
  constructor(ort, manifest, files, kind) {
    if (!manifest?.tensors) throw new TypeError("use `await Trainer.open(bundle)`");
    this.#manifest = manifest;
    this.#graphs = new Graphs(ort, manifest, files, kind);
    this.#template = files.get(manifest.export.file);
    for (const [key, { dtype, shape, offset, initial, saved }] of this.#declared()) {
      const frozen =
        offset !== undefined && viewed(dtype, shape, files.get(FROZEN).subarray(offset));
      const value = frozen || zeros(dtype, shape);
      if (initial && initial !== "weights") {
        value.data.fill(conformed(key, initial, { dtype, shape: [] }).data[0]);
      }
      if (saved) this.#replaced.add(key);
      this.#tensors.set(key, value);
    }
    const { skipped_steps: skipped, seed, groups } = manifest.checkpoint;
    const rates = groups.map((/** @type {any} */ group) => group.learning_rate);
    this.#progress = { steps: 0, skipped, seed, rates, batches: 0, pending: new Map() };
  }

  get stepCount() {
    return this.#progress.steps;
  }

  get skippedSteps() {
    return this.#progress.skipped;
  }

  get weightNames() {
    return this.#declared().flatMap(([key, { name }]) => (key.startsWith("state/") ? [] : [name]));
  }

  /** @param {any} inputs @param {any} [target] @param {any} [sampleWeight] */
  async step(inputs, target, sampleWeight) {
    const batch = batchValues(this.#manifest, inputs, target, sampleWeight);
    return this.#inTurn(async () => {
      const { accumulate } = this.#manifest;
      if (isEmpty(this.#manifest, batch)) {
        if (this.#progress.batches + 1 < accumulate) this.#progress.batches++;
        else await this.#finish();
        return 0;
      }
      if (accumulate === 1 && !this.#progress.batches)
        return (await this.#update("step", batch)).loss;
      const { loss, results } = await this.#attempt("accumulate", batch);
      if (!results) return loss;
      const batches = this.#progress.batches + 1;
      if (batches >= accumulate) {
        await this.#update("apply", results.values, results).finally(() => {
          for (const unused of results.onDevice.values()) unused.dispose();
        });
      } else {
        const pending = [...results.values].filter(([key]) => key.startsWith("pending/"));
        this.#write(results);
        Object.assign(this.#progress, { batches, pending: new Map(pending) });
      }
      return loss;
    });
  }

  async apply() {
    return this.#inTurn(() => this.#finish());
  }

  /** @param {any} inputs @param {any} [target] @param {any} [sampleWeight] */
  async evaluate(inputs, target, sampleWeight) {
    const batch = batchValues(this.#manifest, inputs, target, sampleWeight);
    if (isEmpty(this.#manifest, batch)) throw new Error("the batch is empty, so it has no loss");
    return this.#inTurn(async () => (await this.#attempt("evaluate", batch)).loss);
  }

  /** @param {any} inputs @param {{ output?: string }} [options] */
  async predict(inputs, { output } = {}) {
    const { outputs } = this.#manifest;
    const number = outputs.indexOf(output ?? outputs[0]);
    if (number < 0) throw new Error(`the bundle has no output '${output}'; it has ${outputs}`);
    const batch = inputValues(this.#manifest, inputs);
    return this.#inTurn(async () => {
      const { results } = await this.#attempt(`predict${number}`, batch);
      return this.#graphs.tensor(widened(/** @type {Value} */ (results?.values.get("prediction"))));
    });
  }

  /** @param {string} [group] */
  getLearningRate(group) {
    const rates = new Set(this.#groups(group).map((number) => this.#rate("learning_rate", number)));
    if (rates.size > 1)
      throw new Error(`the groups' learning rates differ, ${[...rates]}; name one`);
    return [...rates][0];
  }

  /** @param {number} rate @param {string} [group] */
  setLearningRate(rate, group) {
    if (typeof rate !== "number" || !(rate >= 0 && Math.fround(rate) < Infinity)) {
      throw new RangeError(`the learning rate must be a finite number of at least 0, got ${rate}`);
    }
    for (const number of this.#groups(group)) this.#progress.rates[number] = rate;
  }

  /** @param {string} name */
  async getWeights(name) {
    const [, value] = this.#weights(name);
    return this.#inTurn(async () => {
      await this.#graphs.copies.fetch([value]);
      return this.#graphs.tensor(widened({ ...value, data: value.data.slice() }));
    });
  }

  /** @param {string} name @param {any} values */
  async setWeights(name, values) {
    const [key, old] = this.#weights(name);
    const { data } = conformed(`'${name}'`, values, old);
    return this.#inTurn(() => this.#replace(new Map([[key, bytesOf(data)]])));
  }

  async save({ weightsOnly = false } = {}) {
    return this.#inTurn(async () => {
      await this.#graphs.copies.fetch(this.#tensors.values());
      const { steps, skipped, seed, rates, batches, pending } = this.#progress;
      const metadata = structuredClone(this.#manifest.checkpoint);
      Object.assign(metadata, { step_count: steps, skipped_steps: skipped, seed });
      rates.forEach((rate, number) => (metadata.groups[number].learning_rate = rate));
      const tensors = [...this.#tensors].filter(([key]) =>
        "offset" in this.#manifest.tensors[key]
          ? this.#replaced.has(key)
          : !(weightsOnly && key.startsWith("state/")),
      );
      if (weightsOnly) metadata.weights_only = true;
      else if (batches) {
        const terms = (pending.size ? this.#manifest.terms : []).map(
          (/** @type {any} */ term, /** @type {number} */ number) => ({
            ...term,
            count: pending.get(`pending/${number}/count`)?.data[0] ?? null,
          }),
        );
        metadata.sections = { pending: { batches, terms } };
        tensors.push(...[...pending].filter(([key]) => !/^pending\/\d+\/count$/.test(key)));
      }
      return writeCheckpoint(metadata, tensors);
    });
  }

  /** @param {Uint8Array | ArrayBuffer} bytes */
  async load(bytes, { weightsOnly = false } = {}) {
    if (!ArrayBuffer.isView(bytes) && !(bytes instanceof ArrayBuffer)) {
      throw new TypeError("load takes the bytes of a checkpoint");
    }
    const work = async () => this.#take(await readCheckpoint(bytesOf(bytes)), weightsOnly);
    return this.#inTurn(work, !weightsOnly);
  }

  async export({ slow = false } = {}) {
    if (slow && ![...this.#tensors.keys()].some((key) => key.startsWith("state/slow/"))) {
      throw new Error("slow needs a parameter under EnsembleRowwiseAdagrad");
    }
    return this.#inTurn(async () => {
      await this.#graphs.copies.fetch(this.#tensors.values());
      const parts = [];
      let start = 0;
      for (const [offset, key] of this.#manifest.export.holes) {
        const { name, dtype } = this.#manifest.tensors[key];
        const value = (slow && this.#tensors.get(`state/slow/${name}`)) || this.#weights(name)[1];
        parts.push(
          this.#template.subarray(start, (start = offset)),
          bytesOf(asFloats(value, dtype).data),
        );
      }
      return { "model.onnx": joined([...parts, this.#template.subarray(start)]) };
    });
  }

  async close() {
    this.#closed = true;
    await (this.#queue = this.#queue.then(() => this.#graphs.release()));
  }

  /** @template T @param {() => T | Promise<T>} work @returns {Promise<T>} */
  #inTurn(work, mends = false) {
    if (this.#closed) throw new Error("this trainer has been closed");
    const result = this.#queue.then(() => {
      if (mends || !this.#damaged) return work();
      throw new Error("the weights are partly written, since a step failed; load a checkpoint");
    });
    this.#queue = result.then(
      () => {},
      () => {},
    );
    return result;
  }

  /** @returns {[string, any][]} */
  #declared() {
    return Object.entries(this.#manifest.tensors).filter(([key]) => !key.startsWith("pending/"));
  }

  /** @param {string} name @returns {[string, Value]} */
  #weights(name) {
    for (const key of [`params/${name}`, `buffers/${name}`]) {
      const value = this.#tensors.get(key);
      if (value) return [key, value];
    }
    throw new Error(`there are no weights '${name}'; there are ${this.weightNames.slice(0, 20)}`);
  }

  /** @param {string} [pattern] */
  #groups(pattern) {
    /** @type {string[]} */
    const patterns = this.#manifest.checkpoint.groups.map((/** @type {any} */ g) => g.pattern);
    if (pattern === undefined) return [...patterns.keys()];
    if (!patterns.includes(pattern)) {
      throw new Error(`there is no group '${pattern}'; a group goes by its pattern: ${patterns}`);
    }
    return [patterns.indexOf(pattern)];
  }

  /** @param {string} role @param {number} group @returns {number} */
  #rate(role, group) {
    const rate = this.#progress.rates[group];
    const fixed = role === "momentum" ? this.#manifest.groups[group].momentum : rate;
    if (typeof rate === "number") return fixed;
    return this.#scheduled.get(`${role}/${group}`)?.data[0] ?? fixed;
  }

  /** @param {number} step */
  async #schedule(step) {
    const { schedule } = this.#graphs;
    return schedule
      ? (await this.#graphs.run(schedule, () => scalar("int64", step))).values
      : new Map();
  }

  /** Any value but a batch's. @param {string} key @returns {Value | undefined} */
  #value(key) {
    const { steps, seed, batches, pending } = this.#progress;
    const known = this.#tensors.get(key) ?? pending.get(key);
    if (known) return known;
    const [role, number] = key.split("/", 2);
    switch (role) {
      case "step":
        return scalar("int64", steps + 1);
      case "seed":
        return scalar("int64", seed);
      case "batches":
        return scalar("int64", batches);
      case "loss_scale":
        return scalar("float32", this.#manifest.checkpoint.loss_scale);
      case "learning_rate":
      case "momentum":
        return scalar("float32", this.#rate(role, Number(number)));
      case "pending": {
        const { dtype, shape } = this.#manifest.tensors[key];
        return zeros(dtype, shape.map(Number));
      }
    }
  }

  /** @param {string} name */
  #sweeps(name) {
    const { groups } = this.#manifest.checkpoint;
    const group = groups.findIndex((/** @type {any} */ own) => own.parameters.includes(name));
    return this.#scheduled.get(`sweep/${group}`)?.data[0] > 0;
  }

  /**
   * Run a graph, and throw if it finds a fault. One that is skipped has no results.
   * @param {string} role @param {Map<string, Value>} given
   * @returns {Promise<{ loss: number, results?: Results }>}
   */
  async #attempt(role, given) {
    const [graph, writes] = [this.#graphs.roles[role], role === "step" || role === "apply"];
    const results = await this.#graphs.run(
      graph,
      (key) => given.get(key) ?? this.#value(key),
      (name) => writes && this.#sweeps(name),
    );
    const [status, loss, notice] = ["status", "loss", "notice"].map((key) =>
      Number(results.values.get(key)?.data[0] ?? 0),
    );
    if (notice && !this.#warned) {
      this.#warned = true;
      console.warn(graph.notices[notice - 1]);
    }
    if (!status) return { loss, results };
    for (const tensor of results.onDevice.values()) tensor.dispose();
    const isSkippable = status % STATUS_BASE >= FIRST_SKIPPABLE;
    if (!isSkippable || this.#manifest.checkpoint.nonfinite !== "skip") {
      const isLoss = isSkippable && !Number.isFinite(loss);
      throw new Error(isLoss ? this.#manifest.loss_fault : graph.faults[status]);
    }
    this.#progress.skipped++;
    return { loss };
  }

  /** Step on the micro-batches so far, unless all were empty. Gives whether it did. */
  async #finish() {
    if (this.#progress.pending.size) return (await this.#update("apply", new Map())).applied;
    this.#progress.batches = 0;
    return false;
  }

  /** @param {string} role @param {Map<string, Value>} given @param {Results} [lastBatch] */
  async #update(role, given, lastBatch) {
    const next = await this.#schedule(this.#progress.steps + 2);
    const { then } = this.#graphs.roles[role];
    for (const graph of then) await this.#graphs.open(graph);
    const { loss, results } = await this.#attempt(role, given);
    Object.assign(this.#progress, { batches: 0, pending: new Map() });
    if (results) {
      this.#damaged = true; // Nothing but a lack of memory can stop what follows.
      for (const graph of then) {
        this.#write(
          await this.#graphs.run(graph, (key) => results.values.get(key) ?? this.#value(key)),
        );
      }
      if (lastBatch) this.#write(lastBatch);
      this.#write(results);
      this.#damaged = false;
      this.#progress.steps++;
      this.#scheduled = next;
    }
    return { loss, applied: Boolean(results) };
  }

  /** @param {Results} results */
  #write({ values, tables, onDevice }) {
    for (const [key, tensor] of onDevice) {
      this.#graphs.copies.replace(/** @type {Value} */ (this.#tensors.get(key)), tensor);
    }
    onDevice.clear();
    for (const [key, value] of values) {
      const old = this.#tensors.get(key);
      const table = tables.get(this.#manifest.tensors[key]?.name);
      if (old && table) table.scatter(old, value);
      else old?.data.set(value.data);
    }
  }

  /** @param {Map<string, Uint8Array>} tensors */
  async #replace(tensors) {
    const frozen = [...tensors.keys()].filter((key) => "offset" in this.#manifest.tensors[key]);
    if (frozen.length) await this.#graphs.refresh();
    for (const key of frozen) this.#replaced.add(key);
    for (const [key, bytes] of tensors) {
      const value = /** @type {Value} */ (this.#tensors.get(key));
      bytesOf(value.data).set(bytes);
      this.#graphs.copies.forget(value);
    }
  }

  /** @param {import("./checkpoint.js").Checkpoint} checkpoint @param {boolean} weightsOnly */
  async #take(checkpoint, weightsOnly) {
    const [manifest, { rates }] = [this.#manifest, this.#progress];
    const isPlain = !weightsOnly && !checkpoint.metadata?.weights_only;
    const progress = wellFormed(() => isPlain && matchProgress(manifest, checkpoint, rates));
    const tensors = wellFormed(() => matchTensors(manifest, checkpoint, weightsOnly));
    const scheduled = await this.#schedule((progress || this.#progress).steps + 1);
    await this.#replace(tensors);
    this.#progress = progress || { ...this.#progress, batches: 0, pending: new Map() };
    this.#scheduled = scheduled;
    this.#damaged = false;
    for (const [key, { name, dtype, initial }] of weightsOnly ? this.#declared() : []) {
      if (initial !== "weights") continue;
      const [, weights] = this.#weights(name);
      await this.#graphs.copies.fetch([weights]);
      await this.#replace(new Map([[key, bytesOf(asFloats(weights, dtype).data)]]));
    }
  }
}
