// Keep weights and state in WebGPU's memory. The host's copies catch up only when they are read.

import { bytesOf } from "./values.js";

/** @typedef {import("./values.js").Value} Value */

const TYPES = ["float32", "float16", "uint8", "int8"];
const [MAP_READ, COPY_SRC, COPY_DST, STORAGE] = [1, 4, 8, 128];

export async function requireAdapter() {
  const gpu = /** @type {any} */ (globalThis.navigator)?.gpu;
  if (await gpu?.requestAdapter()) return;
  const cause = gpu ? "this browser offers no adapter" : "this runtime has no navigator.gpu";
  throw new Error(`device "webgpu" cannot be used: ${cause}`);
}

export class DeviceCopies {
  /** `isNewer` than the host's value. @type {Map<Value, { tensor: any, isNewer: boolean }>} */
  #copies = new Map();
  #ort;

  /** @param {any} ort */
  constructor(ort) {
    this.#ort = ort;
  }

  /** Graphs read the other tensors on the host. @param {{ dtype: string, shape: any[] }} tensor */
  static holds({ dtype, shape }) {
    return TYPES.includes(dtype) && shape.length > 0 && !shape.includes(0);
  }

  /** Call it once a session is open, which chooses the device. @param {Value} value */
  async tensor(value) {
    if (!this.#copies.has(value)) {
      const bytes = bytesOf(value.data);
      const size = Math.ceil(bytes.length / 16) * 16;
      const usage = STORAGE | COPY_SRC | COPY_DST;
      const device = await this.#ort.env.webgpu.device;
      const buffer = device.createBuffer({ size, usage, mappedAtCreation: true });
      new Uint8Array(buffer.getMappedRange()).set(bytes);
      buffer.unmap();
      const options = { dataType: value.dtype, dims: value.shape, dispose: () => buffer.destroy() };
      const tensor = this.#ort.Tensor.fromGpuBuffer(buffer, options);
      this.#copies.set(value, { tensor, isNewer: false });
    }
    return this.#copies.get(value)?.tensor;
  }

  /** Take over a graph's output. @param {Value} value @param {any} tensor */
  replace(value, tensor) {
    this.forget(value);
    this.#copies.set(value, { tensor, isNewer: true });
  }

  /** After the host has overwritten it. @param {Value} value */
  forget(value) {
    this.#copies.get(value)?.tensor.dispose();
    this.#copies.delete(value);
  }

  /** Bring those values up to date. @param {Iterable<Value>} values */
  async fetch(values) {
    for (const value of values) {
      const copy = this.#copies.get(value);
      if (!copy?.isNewer) continue;
      const [bytes, device] = [bytesOf(value.data), await this.#ort.env.webgpu.device];
      const size = Math.ceil(bytes.length / 4) * 4;
      const staging = device.createBuffer({ size, usage: MAP_READ | COPY_DST });
      try {
        const encoder = device.createCommandEncoder();
        encoder.copyBufferToBuffer(copy.tensor.gpuBuffer, 0, staging, 0, size);
        device.queue.submit([encoder.finish()]);
        await staging.mapAsync(MAP_READ);
        bytes.set(new Uint8Array(staging.getMappedRange(), 0, bytes.length));
        copy.isNewer = false;
      } finally {
        staging.destroy();
      }
    }
  }

  /** Bring every value back to the host. */
  async evict() {
    await this.fetch(this.#copies.keys());
    this.release();
  }

  release() {
    for (const value of [...this.#copies.keys()]) this.forget(value);
  }
}
