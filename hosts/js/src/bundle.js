// Read a bundle's files, and check them against its manifest.

import { bytesOf } from "./values.js";

const [FORMAT, VERSION] = ["ort-optim bundle", 1];
// The manifest starts with the checksum of the rest: {"sha256": "...",
const [CHECKSUM_START, CHECKSUM_END, REST] = [12, 76, 78];

/** @param {Uint8Array} bytes */
export async function sha256(bytes) {
  if (!globalThis.crypto?.subtle) {
    throw new Error("ort-optim needs the Web Crypto API: serve the page by https, or on localhost");
  }
  return new Uint8Array(await crypto.subtle.digest("SHA-256", /** @type {any} */ (bytes)));
}

/** @param {Uint8Array} bytes */
export const hex = (bytes) => Array.from(bytes, (x) => x.toString(16).padStart(2, "0")).join("");

/** @param {any} source @returns {(name: string) => Promise<Uint8Array>} */
function reader(source) {
  if (typeof source !== "string" && !(source instanceof URL)) {
    return async (name) => {
      if (!source?.[name]) throw new Error("it is not among the files");
      return bytesOf(source[name]).slice();
    };
  }
  const files = globalThis.process?.getBuiltinModule?.("node:fs/promises");
  if (files && !/^https?:/.test(String(source))) {
    const { fileURLToPath } = process.getBuiltinModule("node:url");
    const folder = /^file:/.test(String(source)) ? fileURLToPath(source) : source;
    return async (name) => bytesOf(await files.readFile(`${folder}/${name}`));
  }
  const base = new URL(source, globalThis.document?.baseURI ?? globalThis.location?.href);
  return async (name) => {
    const url = new URL(base);
    url.pathname = `${base.pathname.replace(/\/$/, "")}/${name}`;
    const response = await fetch(url);
    if (!response.ok) throw new Error(`the server answers ${response.status}`);
    return bytesOf(await response.arrayBuffer());
  };
}

/** @param {any} graph @returns {string[]} */
const filesOf = (graph) =>
  graph ? [graph.file, ...[graph.ids, ...graph.then].flatMap(filesOf)] : [];

/**
 * The manifest, and the files by name, less those that only other kinds of graph need.
 * @param {any} source @param {string} kind @returns {Promise<[any, Map<string, Uint8Array>]>}
 */
export async function readBundle(source, kind) {
  const read = reader(source);
  /** @param {string} name */
  const bytesIn = (name) =>
    read(name).catch((cause) => {
      throw new Error(`the bundle's ${name} cannot be read: ${cause.message}`, { cause });
    });
  const manifest = await checkedManifest(await bytesIn("manifest.json"));
  if (!manifest.graphs[kind]) {
    throw new Error(
      "the bundle has no graphs for WebGPU: it has bfloat16 tensors, or is from an earlier " +
        "release and must be written again",
    );
  }
  const own = new Set(
    [manifest.schedule, ...Object.values(manifest.graphs[kind])].flatMap(filesOf),
  );
  const all = new Set(Object.values(manifest.graphs).flatMap(Object.values).flatMap(filesOf));
  const needed = Object.entries(manifest.files).filter(([name]) => own.has(name) || !all.has(name));
  const files = needed.map(async ([name, { size, sha256: wanted }]) => {
    if (!/^\w[\w.-]*$/.test(name)) throw new Error(`the bundle names a file outside it, ${name}`);
    const bytes = await bytesIn(name);
    if (bytes.length !== size) {
      const fault = bytes.length < size ? "truncated" : "corrupted";
      throw new Error(
        `the bundle's ${name} is ${fault}: it has ${bytes.length} bytes, and should have ${size}`,
      );
    }
    if (hex(await sha256(bytes)) !== wanted) {
      throw new Error(`the bundle's ${name} is corrupted: it does not match its checksum`);
    }
    return /** @type {const} */ ([name, bytes.byteOffset % 8 ? bytes.slice() : bytes]);
  });
  return [manifest, new Map(await Promise.all(files))];
}

/** @param {Uint8Array} bytes */
async function checkedManifest(bytes) {
  const decoder = new TextDecoder();
  let manifest;
  try {
    manifest = JSON.parse(decoder.decode(bytes));
  } catch (cause) {
    throw new Error("the bundle's manifest.json is truncated or corrupted", { cause });
  }
  if (manifest?.format !== FORMAT) {
    throw new Error("manifest.json is corrupted, or is not that of an ort-optim bundle");
  }
  if (manifest.version > VERSION) {
    throw new Error(
      `the bundle has the newer format version ${manifest.version}, and this release reads up ` +
        `to ${VERSION}; upgrade ort-optim`,
    );
  }
  const stated = decoder.decode(bytes.subarray(CHECKSUM_START, CHECKSUM_END));
  if (hex(await sha256(bytes.subarray(REST))) !== stated) {
    throw new Error("the bundle's manifest.json is corrupted: it does not match its checksum");
  }
  return manifest;
}
