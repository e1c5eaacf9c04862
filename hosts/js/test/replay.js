// Make a list of calls, and give what each returns. tests/hosts/calls.py describes them.

export const SOFTWARE_ADAPTER = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"];

const TYPES = {
  1: ["float32", Float32Array],
  6: ["int32", Int32Array],
  7: ["int64", BigInt64Array],
  9: ["bool", Uint8Array],
  10: ["float16", Uint16Array],
};

function tensor({ type: code, shape, bytes }) {
  const [type, Elements] = TYPES[code];
  return { type, dims: shape, data: new Elements(Uint8Array.from(bytes).buffer) };
}

function tensors(list) {
  if (!list || !list[0]?.name) return list?.[0] && tensor(list[0]);
  return Object.fromEntries(list.map((own) => [own.name, tensor(own)]));
}

function shown({ type, dims, data }) {
  const code = Object.keys(TYPES).find((key) => TYPES[key][0] === type);
  return { type: Number(code), shape: dims, bytes: [...new Uint8Array(data.buffer)] };
}

/** `open`, `read` and `write` take paths. */
export async function replay(calls, { open, read, write }) {
  let trainer;
  const actions = {
    step: (_, batch) => trainer.step(...batch),
    evaluate: (_, batch) => trainer.evaluate(...batch),
    apply: () => trainer.apply(),
    get_rate: ({ group }) => trainer.getLearningRate(group),
    set_rate: ({ rate, group }) => trainer.setLearningRate(rate, group),
    counts: () => [trainer.stepCount, trainer.skippedSteps],
    predict: async ({ output }, [inputs]) => shown(await trainer.predict(inputs, { output })),
    async weights() {
      const all = {};
      for (const name of trainer.weightNames) all[name] = shown(await trainer.getWeights(name));
      return all;
    },
    set_weights: ({ inputs: [own] }) => trainer.setWeights(own.name, tensor(own)),
    async open({ path }) {
      await trainer?.close();
      trainer = await open(path);
    },
    save: async (call) => write(call.path, await trainer.save({ weightsOnly: call.weights_only })),
    load: async (call) => trainer.load(await read(call.path), { weightsOnly: call.weights_only }),
    export: async ({ path, slow }) => write(path, (await trainer.export({ slow }))["model.onnx"]),
  };
  const results = [];
  for (const call of calls) {
    const batch = [call.inputs, call.target, call.sample_weight].map(tensors);
    try {
      results.push((await actions[call.call](call, batch)) ?? null);
    } catch (error) {
      results.push({ error: error.message });
    }
  }
  return results;
}
