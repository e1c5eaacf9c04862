// Tensors as the host holds them, and the conversions from what users give.

/**
 * 16-bit floats are held as their bits.
 * @typedef {{ dtype: string, shape: number[], data: any }} Value
 * @typedef {{ dtype: string, shape: (number | null)[] | null }} Declared
 */

/** For each type, its array and its name in a safetensors file. @type {Record<string, any[]>} */
export const TYPES = {
  bool: [Uint8Array, "BOOL"],
  int8: [Int8Array, "I8"],
  int16: [Int16Array, "I16"],
  int32: [Int32Array, "I32"],
  int64: [BigInt64Array, "I64"],
  uint8: [Uint8Array, "U8"],
  uint16: [Uint16Array, "U16"],
  uint32: [Uint32Array, "U32"],
  uint64: [BigUint64Array, "U64"],
  float16: [Uint16Array, "F16"],
  bfloat16: [Uint16Array, "BF16"],
  float32: [Float32Array, "F32"],
  float64: [Float64Array, "F64"],
};

/** @param {readonly number[]} shape */
export const sizeOf = (shape) => shape.reduce((size, each) => size * each, 1);

/** @param {ArrayBufferView | ArrayBuffer} data */
export const bytesOf = (data) =>
  ArrayBuffer.isView(data)
    ? new Uint8Array(data.buffer, data.byteOffset, data.byteLength)
    : new Uint8Array(data);

/** @param {string} dtype @param {number[]} shape @returns {Value} */
export const zeros = (dtype, shape) => ({ dtype, shape, data: new TYPES[dtype][0](sizeOf(shape)) });

/** @param {string} dtype @param {number} x @returns {Value} */
export function scalar(dtype, x) {
  return { dtype, shape: [], data: TYPES[dtype][0].of(dtype === "int64" ? BigInt(x) : x) };
}

/** The same memory. @param {string} dtype @param {number[]} shape @param {Uint8Array} bytes */
export function viewed(dtype, shape, bytes) {
  return { dtype, shape, data: new TYPES[dtype][0](bytes.buffer, bytes.byteOffset, sizeOf(shape)) };
}

/** @param {readonly Uint8Array[]} parts */
export function joined(parts) {
  const whole = new Uint8Array(parts.reduce((size, part) => size + part.length, 0));
  parts.reduce((start, part) => (whole.set(part, start), start + part.length), 0);
  return whole;
}

/** @param {number} bits */
function fromHalf(bits) {
  const [exponent, fraction] = [(bits >> 10) & 31, bits & 1023];
  let size = exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24;
  if (exponent === 31) size = fraction ? NaN : Infinity;
  return bits >> 15 ? -size : size;
}

/** Ties go to even. @param {number} x @param {number} bits Those of `x` as a float32. */
function toHalf(x, bits) {
  const [sign, size] = [(bits >>> 16) & 0x8000, Math.abs(x)];
  if (!(size < 65520)) return sign | (Number.isNaN(x) ? 0x7e00 : 0x7c00);
  const exponent = Math.max(((bits >>> 23) & 255) - 127, -14);
  const places = size * 2 ** (10 - exponent) + 2 ** 52 - 2 ** 52;
  return sign | ((exponent + 14) * 1024 + places);
}

/** With float32 in place of a 16-bit float. @param {Value} value @returns {Value} */
export function widened(value) {
  if (!value.dtype.endsWith("float16")) return value;
  const wide = zeros("float32", value.shape);
  const [bits, narrow] = [new Uint32Array(wide.data.buffer), value.data];
  if (value.dtype === "bfloat16") for (let i = 0; i < bits.length; i++) bits[i] = narrow[i] << 16;
  else for (let i = 0; i < bits.length; i++) wide.data[i] = fromHalf(narrow[i]);
  return wide;
}

/** From float32 or a 16-bit float, to another of those. @param {Value} value @param {string} dtype */
export function asFloats(value, dtype) {
  if (value.dtype === dtype) return value;
  const wide = widened(value);
  if (dtype === "float32") return wide;
  const [narrow, x] = [zeros(dtype, value.shape), wide.data];
  const bits = new Uint32Array(x.buffer, x.byteOffset, x.length);
  for (let i = 0; i < x.length; i++) {
    if (dtype === "float16") narrow.data[i] = toHalf(x[i], bits[i]);
    else if (Number.isNaN(x[i])) narrow.data[i] = 0x7fc0;
    else narrow.data[i] = (bits[i] + 0x7fff + ((bits[i] >>> 16) & 1)) >>> 16;
  }
  return narrow;
}

/** @param {any} given @returns {given is any[]} */
const isList = (given) => Array.isArray(given) || ArrayBuffer.isView(given);

/** @param {any} given */
export const isTensor = (given) => Array.isArray(given?.dims) && typeof given.type === "string";

/** @param {string} what @param {any} given @returns {[number[], ArrayLike<any>]} */
function flattened(what, given) {
  if (isTensor(given)) {
    const isBits = given.type === "float16" && given.data instanceof Uint16Array;
    const value = { dtype: isBits ? "float16" : "", shape: [...given.dims], data: given.data };
    if (given.data.length !== sizeOf(given.dims)) throw new Error(`${what} does not fill its dims`);
    return [value.shape, widened(value).data];
  }
  /** @type {number[]} */
  const shape = [];
  for (let item = given; isList(item); item = item[0]) shape.push(item.length);
  if (shape.length === 1) return [shape, given];
  /** @type {any[]} */
  const elements = [];
  /** @param {any} item @param {number} axis */
  const visit = (item, axis) => {
    if (axis === shape.length) return void elements.push(item);
    if (!isList(item) || item.length !== shape[axis]) {
      throw new Error(`${what} is not a rectangular array; pad its rows to one length`);
    }
    for (const inner of item) visit(inner, axis + 1);
  };
  visit(given, 0);
  return [shape, elements];
}

/**
 * A copy of a user's data in that type. No integer may change.
 * @param {string} what @param {any} given @param {string} dtype @returns {Value}
 */
function converted(what, given, dtype) {
  const [shape, elements] = flattened(what, given);
  const isFloat = dtype.includes("float");
  const value = zeros(isFloat && dtype !== "float64" ? "float32" : dtype, shape);
  const [data, isBig] = [value.data, dtype.endsWith("int64")];
  if (elements.constructor === data.constructor && dtype !== "bool") data.set(elements);
  else {
    for (let i = 0; i < data.length; i++) {
      const x = elements[i];
      const kind = typeof x;
      if (kind !== "number" && kind !== "bigint" && kind !== "boolean") {
        throw new TypeError(`${what} must hold numbers, and has ${JSON.stringify(x)} at ${i}`);
      }
      const isExact = kind !== "number" || Number.isSafeInteger(x);
      data[i] = isBig ? BigInt(isExact ? x : 0) : Number(x);
      if (!isFloat && (!isExact || data[i] != x || (dtype === "bool" && x > 1))) {
        throw new RangeError(`${what} has ${x} at ${i}, which is no exact ${dtype}`);
      }
    }
  }
  return asFloats(value, dtype);
}

/**
 * Labels are `loose`: they may have more or fewer trailing axes of 1.
 * @param {string} what @param {any} given @param {Declared} declared @param {boolean} [loose]
 */
export function conformed(what, given, { dtype, shape: sizes }, loose = false) {
  const value = converted(what, given, dtype);
  if (!sizes) return value;
  let shape = value.shape;
  if (loose && sizeOf(shape.slice(sizes.length)) === 1) shape = sizes.map((_, i) => shape[i] ?? 1);
  if (shape.length !== sizes.length || sizes.some((size, i) => (size ?? shape[i]) !== shape[i])) {
    const wanted = sizes.map((size) => size ?? "any").join(", ");
    throw new Error(`${what} must have shape [${wanted}], got [${value.shape.join(", ")}]`);
  }
  return { ...value, shape };
}
