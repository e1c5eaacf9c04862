import type { Tensor } from "onnxruntime-web";

type Element = number | bigint | boolean;
type Nested = Element | ArrayLike<Element> | readonly Nested[];

/** Nested arrays, a typed array as a vector, or an ONNX Runtime tensor. */
export type Data = Nested | Tensor;

/** For a bundle with several losses, one for each, by the name of its output. */
export type Labels = Data | Record<string, Data>;

export interface OpenOptions {
  /** Where the graphs run. "webgpu" fails where there is no adapter. */
  device?: "cpu" | "webgpu";
  /** The module of ONNX Runtime: `onnxruntime-node`, or a build that cannot be imported by name. */
  ort?: unknown;
}

/** Calls that return a promise run in the order in which they were made. */
export class Trainer {
  private constructor(...parts: never[]);

  /** From a folder in Node, a URL, or the bundle's files by name. */
  static open(
    bundle: string | URL | Record<string, Uint8Array | ArrayBuffer>,
    options?: OpenOptions,
  ): Promise<Trainer>;

  /** The number of updates applied. */
  readonly stepCount: number;
  /** The number of steps that `nonfinite="skip"` has left out. */
  readonly skippedSteps: number;
  /** The names of the weights, trained or frozen, and of the running statistics. */
  readonly weightNames: string[];

  /** Train on a batch, all or nothing. Gives its loss before the update. */
  step(inputs: Record<string, Data>, target?: Labels, sampleWeight?: Labels): Promise<number>;
  /** Take the step early, on the micro-batches so far. Gives whether it did. */
  apply(): Promise<boolean>;
  /** The loss of a batch in evaluation mode. Nothing changes. */
  evaluate(inputs: Record<string, Data>, target?: Labels, sampleWeight?: Labels): Promise<number>;
  /** The prediction, or another output. 16-bit floats come as float32. */
  predict(inputs: Record<string, Data>, options?: { output?: string }): Promise<Tensor>;

  /** The rate of the next step: of the group with that pattern, or that all groups share. */
  getLearningRate(group?: string): number;
  /** Replace the rate or the schedule of one group, or of all. */
  setLearningRate(rate: number, group?: string): void;

  /** A copy. 16-bit floats come as float32. */
  getWeights(name: string): Promise<Tensor>;
  /** The optimizer's state stays as it is. */
  setWeights(name: string, values: Data): Promise<void>;

  /** A checkpoint in the Python package's format. */
  save(options?: { weightsOnly?: boolean }): Promise<Uint8Array>;
  /** One that is damaged or does not fit changes nothing. */
  load(bytes: Uint8Array | ArrayBuffer, options?: { weightsOnly?: boolean }): Promise<void>;
  /** An inference model, as "model.onnx". With `slow`, it has the ensemble's slow copies. */
  export(options?: { slow?: boolean }): Promise<Record<string, Uint8Array>>;

  /** Free the sessions' memory. */
  close(): Promise<void>;
}
