// Trains a fresh model on the ratings that it is sent, and answers with its recommendations.

import { Trainer } from "./ort-optim/trainer.js";

const [STEPS, SHOWN] = [80, 10];

const device = self.name;

const opened = (async () => {
  const ort = await import(device === "webgpu" ? "./ort.webgpu.min.mjs" : "./ort.wasm.min.mjs");
  const trainer = await Trainer.open("bundle", { ort, device });
  const films = [...Array((await trainer.getWeights("film_stars")).dims[0]).keys()];
  return { trainer, films, untrained: await trainer.save() };
})();

async function recommend(ratings) {
  const { trainer, films, untrained } = await opened;
  const [rated, losses, times] = [films.filter((film) => ratings.has(film)), [], []];
  const stars = rated.map((film) => ratings.get(film));
  await trainer.load(untrained);
  while (rated.length && losses.length < STEPS) {
    const start = performance.now();
    losses.push(await trainer.step({ film: rated }, stars));
    times.push(performance.now() - start);
  }
  const { data } = await trainer.predict({ film: films });
  const unseen = films.filter((film) => !ratings.has(film)).sort((a, b) => data[b] - data[a]);
  const best = unseen.slice(0, SHOWN).map((film) => [film, Math.min(data[film], 5)]);
  return { losses, best, milliseconds: times.sort((a, b) => a - b)[STEPS / 2] };
}

onmessage = ({ data: ratings }) =>
  recommend(ratings).then(postMessage, (error) => postMessage({ error: error.message }));
