// Tables stay outside the graphs, which get a compact copy of the rows that a batch reads.

import { zeros } from "./values.js";

/** @typedef {import("./values.js").Value} Value */

/**
 * Numbers the rows that lists of ids read. The padding row is -2 of a compact table, and -1 is zeros.
 */
export class Compaction {
  /** The rows of the whole table, in the order of the compact one. @type {number[]} */
  rows = [];
  /** @type {Map<number, number>} */
  #places = new Map();

  /** @param {string} name @param {number} size @param {number | null} padding */
  constructor(name, size, padding) {
    this.name = name;
    this.size = size;
    this.padding = padding;
  }

  /** @param {number} row */
  #placeOf(row) {
    let place = this.#places.get(row);
    if (place === undefined) this.#places.set(row, (place = this.rows.push(row) - 1));
    return place;
  }

  /** @param {Value} ids @returns {Value} */
  numbered({ data: ids }) {
    const places = zeros("int64", [ids.length]);
    for (let i = 0; i < ids.length; i++) {
      const id = Number(ids[i]);
      if (id < -this.size || id >= this.size) {
        throw new RangeError(`index ${ids[i]} is out of range for '${this.name}'`);
      }
      const row = id < 0 ? id + this.size : id;
      places.data[i] = BigInt(row === this.padding ? -2 : this.#placeOf(row));
    }
    return places;
  }

  /** After the last list. With `all`, a rule is about to pass over every row. @param {boolean} all */
  finish(all) {
    for (let row = 0; all && row < this.size; row++) if (row !== this.padding) this.#placeOf(row);
    if (this.padding !== null) this.rows.push(this.padding);
  }

  /** @param {Value} table */
  gather({ dtype, shape, data }) {
    const [part, width] = [
      zeros(dtype, [this.rows.length + 1, ...shape.slice(1)]),
      data.length / shape[0],
    ];
    this.rows.forEach((row, place) => copyRow(part.data, place, data, row, width));
    return part;
  }

  /** @param {Value} table @param {Value} part */
  scatter({ shape, data }, part) {
    const width = data.length / shape[0];
    this.rows.forEach((row, place) => copyRow(data, row, part.data, place, width));
  }
}

/** @param {any} to @param {number} row @param {any} from @param {number} source @param {number} width */
function copyRow(to, row, from, source, width) {
  if (width > 48) to.set(from.subarray(source * width, (source + 1) * width), row * width);
  else for (let i = 0; i < width; i++) to[row * width + i] = from[source * width + i];
}
