// Steps a ready graph with onnxruntime-web, changes the rate, and prints the table as JSON.
//
//   node examples/js/step.mjs [graphs/adamw.sparse.onnx]

import { readFile } from "node:fs/promises";
import { Stepper, tensor } from "./driver.mjs";

const ready = new URL("../../graphs/rowwise_adagrad.sparse.onnx", import.meta.url);
const weights = tensor("float32", [[1, 2], [3, 4], [5, 6], [7, 8]]);
const stepper = await Stepper.create(await readFile(process.argv[2] ?? ready), { weights });

for (const rate of [0.1, 0.1, 0.5]) {
  stepper.setLearningRate(rate);
  await stepper.step({
    "weights.grad.indices": [2, 0, 2],
    "weights.grad.values": [[1, -2], [0.5, 0.25], [3, 1]],
  });
  console.log(JSON.stringify({ rate, weights: [...stepper.tensors.weights.data] }));
}
