// Trains on the viewer's ratings, and keeps them and the checkpoint in IndexedDB.

import { Trainer } from "./ort-optim/trainer.js";
import * as ort from "./ort.wasm.min.mjs";

const [STEPS, SHOWN, LOSSES_KEPT] = [40, 10, 400];
let trainer, database, films, fresh, viewer;

function answer(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });
}

async function start() {
  trainer = await Trainer.open("bundle", { ort });
  films = [...Array((await trainer.getWeights("film_stars")).dims[0]).keys()];
  fresh = { ratings: new Map(), losses: [], checkpoint: await trainer.save() };
  const opening = indexedDB.open("films");
  opening.onupgradeneeded = () => opening.result.createObjectStore("kept");
  database = await answer(opening);
  viewer = (await answer(database.transaction("kept").objectStore("kept").get("viewer"))) ?? fresh;
  await trainer.load(viewer.checkpoint);
}

async function learn(film, stars) {
  const [ratings, losses] = [
    new Map(viewer.ratings).set(film, stars),
    viewer.losses.slice(STEPS - LOSSES_KEPT),
  ];
  for (let step = 0; step < STEPS; step++) {
    losses.push(await trainer.step({ film: [...ratings.keys()] }, [...ratings.values()]));
    postMessage({ losses });
  }
  return { ratings, losses, checkpoint: await trainer.save() };
}

async function change({ film, stars, forget }) {
  if (forget) await trainer.load(fresh.checkpoint);
  viewer = forget ? fresh : await learn(film, stars);
  const writing = database.transaction("kept", "readwrite");
  writing.objectStore("kept").put(viewer, "viewer");
  await answer(writing);
}

async function report() {
  const { data } = await trainer.predict({ film: films });
  const { ratings, losses } = viewer;
  const unseen = films.filter((film) => !ratings.has(film)).sort((a, b) => data[b] - data[a]);
  const best = unseen.slice(0, SHOWN).map((film) => [film, Math.min(data[film], 5)]);
  postMessage({ ratings, losses, best });
}

let queue = Promise.resolve();
function inTurn(work) {
  queue = queue
    .then(work)
    .then(report)
    .catch((error) => postMessage({ error: error.message }));
}

inTurn(start);
onmessage = ({ data }) => inTurn(() => change(data));
