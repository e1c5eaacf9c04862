// Trains with a graph from `ort-optim export --target train-step`, and prints each loss as JSON.
// The batches are a JSON list, each with nested arrays for the model's inputs and the target.
//
//   node examples/js/train.mjs train.onnx batches.json

import { readFile } from "node:fs/promises";
import { Stepper, readWeights } from "./driver.mjs";

const [graphPath, batchesPath] = process.argv.slice(2);
if (!batchesPath) {
  console.error("usage: node train.mjs GRAPH BATCHES");
  process.exit(2);
}

const weights = readWeights(await readFile(graphPath.replace(/\.onnx$/, ".weights.safetensors")));
const stepper = await Stepper.create(await readFile(graphPath), weights);
const { training } = stepper.contract;

for (const { inputs, target } of JSON.parse(await readFile(batchesPath, "utf8"))) {
  if (training.target) inputs[training.target] = target;
  const outputs = await stepper.step(inputs);
  console.log(JSON.stringify({ step: stepper.stepCount, loss: outputs[training.loss].data[0] }));
}
