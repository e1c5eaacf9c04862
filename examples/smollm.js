// Train the bundle of `smollm.py --bundle` under Node, after `npm ci --prefix hosts/js`.

import { readFileSync } from "node:fs";

import { Trainer } from "../hosts/js/src/trainer.js";

const folder = process.argv[2] ?? "out";
const trainer = await Trainer.open(`${folder}/smollm-bundle`);
for (const { labels, ...inputs } of JSON.parse(readFileSync(`${folder}/smollm-batches.json`))) {
  console.log(`loss ${(await trainer.step(inputs, labels)).toFixed(3)}`);
}
