// The bytes of a checkpoint: a safetensors file that ends with its own SHA-256.

import { hex, sha256 } from "./bundle.js";
import { TYPES, bytesOf, joined, sizeOf } from "./values.js";

/**
 * @typedef {import("./values.js").Value} Value
 * @typedef {{ dtype: string, shape: number[], bytes: Uint8Array }} Stored
 * @typedef {{ metadata: any, tensors: Map<string, Stored> }} Checkpoint
 */

const [FORMAT, VERSION, CHECKSUM_BYTES, LONGEST_HEADER] = ["ort-optim", 3, 32, 100e6];
const DTYPES = new Map(Object.entries(TYPES).map(([dtype, [, code]]) => [code, dtype]));

/** @param {string} predicate */
export const refusal = (predicate) => new Error(`the checkpoint ${predicate}`);

/** @param {any} metadata @param {[string, Value][]} tensors */
export async function writeCheckpoint(metadata, tensors) {
  const version = metadata.sections || metadata.weights_only ? "2" : "1";
  /** @type {Record<string, object>} */
  const header = {
    __metadata__: { format: FORMAT, format_version: version, optimizer: JSON.stringify(metadata) },
  };
  // Widest first, which keeps every tensor aligned.
  const ordered = tensors
    .filter(([, { data }]) => data.length)
    .sort(([, a], [, b]) => b.data.BYTES_PER_ELEMENT - a.data.BYTES_PER_ELEMENT);
  const checksum = {
    dtype: "uint8",
    shape: [CHECKSUM_BYTES],
    data: new Uint8Array(CHECKSUM_BYTES),
  };
  ordered.push(["sha256", checksum]);
  let end = 0;
  for (const [key, { dtype, shape, data }] of ordered) {
    header[key] = { dtype: TYPES[dtype][1], shape, data_offsets: [end, (end += data.byteLength)] };
  }
  const text = new TextEncoder().encode(JSON.stringify(header));
  const padding = new Uint8Array(-text.length & 7).fill(0x20);
  const length = bytesOf(BigUint64Array.of(BigInt(text.length + padding.length)));
  const file = joined([length, text, padding, ...ordered.map(([, { data }]) => bytesOf(data))]);
  file.set(await sha256(file.subarray(0, -CHECKSUM_BYTES)), file.length - CHECKSUM_BYTES);
  return file;
}

/** Its tensors are views of `file`. @param {Uint8Array} file @returns {Promise<Checkpoint>} */
export async function readCheckpoint(file) {
  if (file.length <= 8) throw refusal(`is truncated: it has only ${file.length} bytes`);
  const length = Number(new DataView(file.buffer, file.byteOffset).getBigUint64(0, true));
  if (length > LONGEST_HEADER || file[8] !== 0x7b) {
    throw refusal("is corrupted, or not a checkpoint: it has no safetensors header");
  }
  if (8 + length > file.length) throw refusal("is truncated or corrupted: it ends in its header");
  const text = new TextDecoder().decode(file.subarray(8, 8 + length));
  const { __metadata__: marks, ...entries } = wellFormed(() => JSON.parse(text));
  if (marks?.format !== FORMAT || !/^[1-9]\d*$/.test(marks.format_version)) {
    throw refusal(`is not of ${FORMAT}, or its header is corrupted`);
  }
  if (Number(marks.format_version) > VERSION) {
    throw refusal(
      `has the newer format version ${marks.format_version}, and this release reads up to ` +
        `${VERSION}; upgrade ort-optim`,
    );
  }
  const data = file.subarray(8 + length);
  const [tensors, end] = wellFormed(() => located(entries, data));
  if (data.length !== end) {
    const [fault, size] = [data.length < end ? "truncated" : "corrupted", 8 + length + end];
    throw refusal(`is ${fault}: it has ${file.length} bytes, and should have ${size}`);
  }
  const checksum = await sha256(file.subarray(0, -CHECKSUM_BYTES));
  if (!tensors.delete("sha256") || hex(checksum) !== hex(file.subarray(-CHECKSUM_BYTES))) {
    throw refusal("is corrupted: its contents do not match its checksum");
  }
  return { metadata: wellFormed(() => JSON.parse(marks.optimizer)), tensors };
}

/**
 * The tensors, and where the last one ends.
 * @param {Record<string, any>} entries @param {Uint8Array} data
 * @returns {[Map<string, Stored>, number]}
 */
function located(entries, data) {
  const tensors = new Map();
  let end = 0;
  const ordered = Object.entries(entries).sort(
    (a, b) => a[1].data_offsets[0] - b[1].data_offsets[0],
  );
  for (const [key, { dtype: code, shape, data_offsets: offsets }] of ordered) {
    const [dtype = "", start] = [DTYPES.get(code), end];
    end += sizeOf(shape) * TYPES[dtype][0].BYTES_PER_ELEMENT;
    const sized = shape.every((/** @type {any} */ size) => Number.isSafeInteger(size) && size > 0);
    if (!sized || offsets[0] !== start || offsets[1] !== end) throw new TypeError(key);
    tensors.set(key, { dtype, shape, bytes: data.subarray(start, end) });
  }
  return [tensors, end];
}

/**
 * Reading JSON of the wrong form ends in one of the language's own errors.
 * @template T @param {() => T} read
 */
export function wellFormed(read) {
  try {
    return read();
  } catch (error) {
    if (!(error instanceof TypeError || error instanceof SyntaxError)) throw error;
    throw refusal(`is corrupted: its header is malformed (${error.message})`);
  }
}
