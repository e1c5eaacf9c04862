// node in-node.js CALLS, from a folder where the package is installed.

import { readFile, writeFile } from "node:fs/promises";

import { Trainer } from "ort-optim";

import { replay } from "./replay.js";

const calls = JSON.parse(await readFile(process.argv[2]));
const files = { open: (path) => Trainer.open(path), read: readFile, write: writeFile };
console.log(JSON.stringify(await replay(calls, files)));
