// Shows what the worker reports, and sends it ratings.

const titles = await (await fetch("films.json")).json();
const worker = new Worker("worker.js", { type: "module" });
const byId = (id) => document.getElementById(id);
let ratings = new Map();
let unanswered = 1;

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function send(message) {
  unanswered++;
  document.body.dataset.state = "busy";
  worker.postMessage(message);
}

function row(film, guess) {
  const item = element("li");
  item.append(element("span", { className: "title", textContent: titles[film] }));
  if (guess) item.append(element("span", { className: "guess", textContent: guess.toFixed(1) }));
  for (let stars = 1; stars <= 5; stars++) {
    const textContent = stars <= ratings.get(film) ? "★" : "☆";
    const ariaLabel = `Give ${titles[film]} ${stars} of 5`;
    item.append(
      element("button", { textContent, ariaLabel, onclick: () => send({ film, stars }) }),
    );
  }
  return item;
}

function showFound() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const matches = (film) => words.every((word) => titles[film].toLowerCase().includes(word));
  const films = [...titles.keys()].filter((film) => !ratings.has(film) && matches(film));
  byId("found").replaceChildren(...films.slice(0, 5).map((film) => row(film)));
}

function showLosses(losses) {
  const highest = Math.max(...losses, 1e-6);
  const points = losses.map((loss, i) => [(400 * i) / losses.length, 138 - (135 * loss) / highest]);
  byId("curve").firstElementChild.setAttribute("points", points.join(" "));
  byId("curve").dataset.losses = JSON.stringify(losses);
  byId("status").textContent = losses.length ? `Loss ${losses.at(-1).toFixed(3)}` : "Ready";
}

worker.onmessage = ({ data }) => {
  if (data.losses) showLosses(data.losses);
  if (data.error) byId("status").textContent = data.error;
  if (data.best) {
    ratings = data.ratings;
    byId("recommended").replaceChildren(...data.best.map(([film, guess]) => row(film, guess)));
    byId("rated").replaceChildren(...[...ratings.keys()].reverse().map((film) => row(film)));
    showFound();
  }
  if ((data.best || data.error) && !--unanswered) document.body.dataset.state = "ready";
};
worker.onerror = () => (byId("status").textContent = "This browser cannot run the model.");
byId("search").oninput = showFound;
byId("forget").onclick = () => send({ forget: true });
