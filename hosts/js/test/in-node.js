// node in-node.js [native] CALLS, from a folder where the package is installed.

import { readFile, writeFile } from "node:fs/promises";

import { Trainer } from "ort-optim";

import { replay } from "./replay.js";

const calls = JSON.parse(await readFile(process.argv.at(-1)));
const ort = process.argv[2] === "native" ? await import("onnxruntime-node") : undefined;
const files = { open: (path) => Trainer.open(path, { ort }), read: readFile, write: writeFile };
console.log(JSON.stringify(await replay(calls, files)));
