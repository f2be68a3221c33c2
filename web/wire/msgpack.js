// As much of MessagePack as the protocol uses: everything but the extension types.

const toUtf8 = new TextEncoder();
// By default a decoder would swallow a string's leading U+FEFF.
const fromUtf8 = new TextDecoder("utf-8", { ignoreBOM: true });

/** A `Uint8Array` becomes a bin. Keys whose value is `undefined` are left out. */
export function encode(value) {
  const parts = [...partsOf(value)];
  const bytes = new Uint8Array(parts.reduce((size, part) => size + part.length, 0));
  let at = 0;
  for (const part of parts) {
    bytes.set(part, at);
    at += part.length;
  }
  return bytes;
}

function* partsOf(value) {
  if (value === null) {
    yield [0xc0];
  } else if (typeof value === "boolean") {
    yield [value ? 0xc3 : 0xc2];
  } else if (typeof value === "number") {
    yield number(value);
  } else if (typeof value === "string") {
    const text = toUtf8.encode(value);
    yield text.length < 32 ? [0xa0 + text.length] : header(text.length, 0xd9, 0xda, 0xdb);
    yield text;
  } else if (value instanceof Uint8Array) {
    yield header(value.length, 0xc4, 0xc5, 0xc6);
    yield value;
  } else if (Array.isArray(value)) {
    yield value.length < 16 ? [0x90 + value.length] : header(value.length, null, 0xdc, 0xdd);
    for (const element of value) yield* partsOf(element);
  } else if (typeof value === "object") {
    const pairs = Object.entries(value).filter((pair) => pair[1] !== undefined);
    yield pairs.length < 16 ? [0x80 + pairs.length] : header(pairs.length, null, 0xde, 0xdf);
    for (const keyOrValue of pairs.flat()) yield* partsOf(keyOrValue);
  } else {
    throw new TypeError(`MessagePack has no ${typeof value}`);
  }
}

function number(value) {
  if (!Number.isSafeInteger(value)) return tagged(0xcb, 8, "setFloat64", value);
  if (value >= -32 && value < 128) return [value & 0xff];
  if (value >= 0 && value < 2 ** 32) return header(value, 0xcc, 0xcd, 0xce);
  return tagged(0xd3, 8, "setBigInt64", BigInt(value));
}

/** A count in the narrowest of 8, 16 and 32 bits for which its family has a tag. */
function header(count, tag8, tag16, tag32) {
  if (tag8 && count < 2 ** 8) return [tag8, count];
  if (count < 2 ** 16) return tagged(tag16, 2, "setUint16", count);
  return tagged(tag32, 4, "setUint32", count);
}

function tagged(tag, sizeBytes, setter, value) {
  const bytes = new Uint8Array(1 + sizeBytes);
  bytes[0] = tag;
  new DataView(bytes.buffer)[setter](1, value);
  return bytes;
}

/** Throws a `RangeError` unless the `Uint8Array` holds exactly one value. */
export function decode(bytes) {
  const reader = new Reader(bytes);
  const value = reader.value();
  if (reader.at !== bytes.length) throw new RangeError("bytes follow the MessagePack value");
  return value;
}

class Reader {
  at = 0;
  #bytes;
  #view;

  constructor(bytes) {
    this.#bytes = bytes;
    this.#view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  }

  value() {
    const tag = this.#unsigned(8);
    if (tag < 0x80) return tag;
    if (tag < 0x90) return this.#map(tag - 0x80);
    if (tag < 0xa0) return this.#array(tag - 0x90);
    if (tag < 0xc0) return this.#text(tag - 0xa0);
    if (tag >= 0xe0) return tag - 0x100;
    // Within a family, each tag has a field twice as wide as the one before it.
    switch (tag) {
      case 0xc0:
        return null;
      case 0xc2: case 0xc3:
        return tag === 0xc3;
      case 0xc4: case 0xc5: case 0xc6:
        return this.#binary(this.#unsigned(8 << (tag - 0xc4)));
      case 0xca: case 0xcb:
        return this.#number("Float", 32 << (tag - 0xca));
      case 0xcc: case 0xcd: case 0xce: case 0xcf:
        return this.#unsigned(8 << (tag - 0xcc));
      case 0xd0: case 0xd1: case 0xd2: case 0xd3:
        return this.#number("Int", 8 << (tag - 0xd0));
      case 0xd9: case 0xda: case 0xdb:
        return this.#text(this.#unsigned(8 << (tag - 0xd9)));
      case 0xdc: case 0xdd:
        return this.#array(this.#unsigned(16 << (tag - 0xdc)));
      case 0xde: case 0xdf:
        return this.#map(this.#unsigned(16 << (tag - 0xde)));
      default:
        throw new RangeError(`unsupported MessagePack tag 0x${tag.toString(16)}`);
    }
  }

  #advance(sizeBytes) {
    if (this.at + sizeBytes > this.#bytes.length) throw new RangeError("the value is cut short");
    this.at += sizeBytes;
    return this.at - sizeBytes;
  }

  #number(kind, bits) {
    const big = bits === 64 && kind !== "Float" ? "Big" : "";
    return Number(this.#view[`get${big}${kind}${bits}`](this.#advance(bits / 8)));
  }

  #unsigned(bits) {
    return this.#number("Uint", bits);
  }

  /** A copy, so that it is aligned for wider samples and can be handed to another thread. */
  #binary(sizeBytes) {
    return this.#bytes.slice(this.#advance(sizeBytes), this.at);
  }

  #text(sizeBytes) {
    return fromUtf8.decode(this.#binary(sizeBytes));
  }

  #array(count) {
    const elements = [];
    while (elements.length < count) elements.push(this.value());
    return elements;
  }

  #map(count) {
    const pairs = [];
    while (pairs.length < count) pairs.push([this.value(), this.value()]);
    return Object.fromEntries(pairs);
  }
}
