// node steps.js TASK FOLDER, for benchmarks/hosts.py. It prints median seconds by name, as JSON.

import { readFileSync } from "node:fs";

import * as ort from "onnxruntime-web";

import { Trainer } from "../../hosts/js/src/trainer.js";

const [task, folder] = process.argv.slice(2);
ort.env.wasm.numThreads = 1;
const open = (name) => Trainer.open(`${folder}/${name}`, { ort });
const batches = (name) => JSON.parse(readFileSync(`${folder}/${name}.json`));
const stepping = (trainer, own) => (call) => trainer.step(...own[call % own.length]);

// `maxRSS` would start from that of the process that started this one.
const peakMebibytes = () =>
  /VmHWM:\s*(\d+)/.exec(readFileSync("/proc/self/status", "utf8"))[1] / 1024;

/** In turns, of which the first two are not timed. `steps` has each one's calls a turn, too. */
async function interleave(steps, rounds) {
  const seconds = Object.fromEntries(Object.keys(steps).map((name) => [name, []]));
  for (let turn = 0; turn < rounds + 2; turn++) {
    for (const [name, [step, calls]] of Object.entries(steps)) {
      for (let call = 0; call < calls; call++) {
        const start = performance.now();
        await step(turn * calls + call);
        if (turn > 1) seconds[name].push((performance.now() - start) / 1e3);
      }
    }
  }
  const median = (all) => all.sort((a, b) => a - b)[all.length >> 1];
  return Object.fromEntries(Object.entries(seconds).map(([name, all]) => [name, median(all)]));
}

/** The recommender of the examples, under Adagrad. `lookUp` reads rows of a table. */
async function inTensorFlow(tf, backend, lookUp, own) {
  await tf.setBackend(backend);
  const [users, items] = [671, 9066].map((rows) =>
    tf.variable(tf.randomNormal([rows, 33], 0, 0.05)),
  );
  const optimizer = tf.train.adagrad(0.1);
  return async (call) => {
    await tf.setBackend(backend);
    const [{ user, item, rating }] = own[call % own.length];
    const loss = optimizer.minimize(
      () => {
        // A bias is the last column, so that one lookup serves for both.
        const [p, a] = lookUp(users, tf.tensor1d(user, "int32")).split([32, 1], 1);
        const [q, b] = lookUp(items, tf.tensor1d(item, "int32")).split([32, 1], 1);
        const error = p
          .mul(q)
          .sum(1)
          .add(a.add(b).squeeze([1]))
          .add(3.5)
          .sub(tf.tensor1d(rating));
        return error.square().sum().add(p.square().add(q.square()).sum().mul(0.1));
      },
      true,
      [users, items],
    );
    await loss.data();
    loss.dispose();
  };
}

const TASKS = {
  async rows() {
    const steps = {};
    for (const name of ["small", "large"])
      steps[name] = [stepping(await open(name), batches(name)), 50];
    return interleave(steps, 10);
  },
  async movielens() {
    const tf = await import("@tensorflow/tfjs");
    await import("@tensorflow/tfjs-backend-wasm");
    const own = batches("movielens");
    const products = (table, ids) => tf.oneHot(ids, table.shape[0]).toFloat().matMul(table);
    return interleave(
      {
        ours: [stepping(await open("movielens"), own), 100],
        "TensorFlow.js": [await inTensorFlow(tf, "wasm", products, own), 5],
      },
      6,
    );
  },
  async lora() {
    const steps = { step: [stepping(await open("lora"), batches("lora")), 1] };
    return { ...(await interleave(steps, 1)), peak: peakMebibytes() };
  },
  async minilm() {
    const [trainer, own] = [await open("minilm"), batches("minilm")];
    const start = performance.now();
    await trainer.step(...own[0]);
    const first = (performance.now() - start) / 1e3;
    for (let call = 0; call < 2; call++) await trainer.step(...own[0]);
    const peak = peakMebibytes();
    const forward = () => trainer.predict(own[0][0]);
    return {
      peak,
      first,
      ...(await interleave({ step: [stepping(trainer, own), 2], forward: [forward, 2] }, 4)),
    };
  },
};

console.log(JSON.stringify(await TASKS[task]()));
