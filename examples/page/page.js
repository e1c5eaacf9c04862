// Shows the ratings that stand, and what the worker makes of them.

import { FilmList } from "./lists.js";
import { migrateRatings, readRatings, writeRating } from "./ratings.js";

const FOUND = 5;
const byId = (id) => document.getElementById(id);

function fail(problem, cause) {
  byId("problem").textContent = problem;
  byId("cause").textContent = cause ? `Cause: ${cause}` : "";
  byId("failure").hidden = false;
  byId("status").textContent = "";
  document.body.dataset.state = "failed";
}

/** Without case, accents or punctuation, which becomes `gap`. */
const plain = (text, gap) =>
  text
    .normalize("NFKD")
    .toLowerCase()
    .replace(/\p{M}/gu, "")
    .replace(/[^\p{L}\p{N}\s]/gu, gap);

function search(titles, query) {
  const words = plain(query, " ").split(/\s+/);
  const matches = (film) => words.every((word) => plain(titles[film], "").includes(word));
  const films = [...titles.keys()].filter(matches);
  const count = films.length > FOUND ? `The ${FOUND} best known of ${films.length} films` : "";
  byId("matches").textContent = films.length ? count : `No film here matches “${query}”.`;
  return films.slice(0, FOUND).map((film) => [film]);
}

function showLosses(losses) {
  const [curve, highest] = [byId("curve"), Math.max(...losses, 0.01)];
  const place = (loss, step) => [50 + (345 * step) / losses.length, 135 - (125 * loss) / highest];
  curve.querySelector("polyline").setAttribute("points", losses.map(place).join(" "));
  byId("highest").textContent = losses.length ? highest.toFixed(2) : "";
  byId("steps").textContent = losses.length || "";
  const [first, last] = [losses[0], losses.at(-1)].map((loss) => loss?.toFixed(2));
  const summary = `The squared error went from ${first} to ${last}`;
  curve.ariaLabel = losses.length ? summary : "No training yet";
  byId("status").textContent = losses.length ? `Trained. ${summary}.` : "Ready for your ratings.";
}

/** Returns what asks for training on the ratings that stand. One request is under way at a time. */
function startWorker(showBest) {
  let worker, isBusy, isStale;
  function train() {
    if (document.body.dataset.state === "failed") return;
    document.body.dataset.state = "busy";
    if (!(isStale = isBusy)) worker.postMessage(readRatings());
    isBusy = true;
  }

  function broken(cause) {
    if (!byId("webgpu").checked) {
      return fail("The model could not be run. Your ratings are safe.", cause);
    }
    byId("webgpu").checked = false;
    byId("no-webgpu").textContent = `The switch is off again. Cause: ${cause}`;
    byId("webgpu").onchange();
  }

  function open() {
    const device = byId("webgpu").checked ? "webgpu" : "cpu";
    worker?.terminate();
    [worker, isBusy] = [new Worker("worker.js", { type: "module", name: device }), false];
    worker.onerror = (event) => broken(event.message ?? "its files did not load");
    worker.onmessage = ({ data }) => {
      isBusy = false;
      if (data.error) return broken(data.error);
      if (isStale) return train();
      showLosses(data.losses);
      showBest(data.best);
      if (data.losses.length)
        byId(`${device}-time`).textContent = `${data.milliseconds.toFixed(1)} ms`;
      document.body.dataset.state = "ready";
    };
  }

  byId("webgpu").onchange = () => {
    if (byId("webgpu").checked) byId("no-webgpu").textContent = "";
    open();
    train();
  };
  open();
  return train;
}

async function start() {
  const response = await fetch("films.json");
  if (!response.ok) throw new Error(`the server answers ${response.status} for the list of films`);
  const titles = await response.json();
  await migrateRatings();

  const [found, rated] = ["found", "rated"].map((id) => new FilmList(byId(id), titles, rate));
  const recommended = new FilmList(byId("recommended"), titles, rate, (isWaiting) => {
    byId("refresh").ariaDisabled = !isWaiting;
  });
  const train = startWorker((best) => recommended.show(best));

  function update() {
    const ratings = readRatings();
    for (const list of [found, recommended, rated]) list.showRatings(ratings);
    rated.show([...ratings.keys()].map((film) => [film]));
    byId("forget").ariaDisabled = !ratings.size;
    train();
  }

  function rate(film, stars) {
    try {
      writeRating(film, stars);
    } catch (error) {
      fail("This browser would not store that rating.", error.message);
    }
    update();
  }

  byId("search").oninput = () => found.show(search(titles, byId("search").value), true);
  byId("refresh").onclick = () => recommended.refresh();
  byId("forget").onclick = () => {
    const films = [...readRatings().keys()];
    if (!films.length || !confirm("Forget all your ratings? This cannot be undone.")) return;
    for (const film of films) writeRating(film, 0);
    update();
  };
  addEventListener("storage", update); // Another tab has rated.
  byId("search").oninput();
  update();
}

byId("retry").onclick = () => location.reload();
start().catch((error) => fail("The films could not be loaded.", error.message));
