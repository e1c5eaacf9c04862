// node example.js URL: use the example's page as people do, and check what it shows.

import assert from "node:assert/strict";
import { after, test } from "node:test";

import { chromium } from "playwright-core";

import { SOFTWARE_ADAPTER } from "./replay.js";

const url = process.argv[2];
const browser = await chromium.launch({ executablePath: process.env.CHROMIUM });
after(() => browser.close());

const settled = (page) => page.waitForSelector("body[data-state=ready]");
const titles = (page, list) => page.locator(`#${list} .title`).allTextContents();
const star = (row, stars) => row.getByRole("radio").nth(stars);
const firstRow = (page, list) => page.locator(`#${list} li`).first();

async function opened(context) {
  const page = await (context ?? (await browser.newContext())).newPage();
  page.on("pageerror", assert.ifError);
  await page.goto(url);
  await settled(page);
  return page;
}

async function rate(page, title, stars) {
  await page.fill("#search", title);
  await star(firstRow(page, "found"), stars).click();
}

/** Each rating as the start of its title and its stars, and the recommendations. */
async function shown(page) {
  await settled(page);
  const rated = await page.$$eval("#rated li", (rows) =>
    rows.map((row) => `${row.textContent.slice(0, 7)} ${row.querySelector(":checked").value}`),
  );
  return { rated, recommended: await page.locator("#recommended li").allTextContents() };
}

test("a switch trains on WebGPU, or says why it cannot", async () => {
  const args = SOFTWARE_ADAPTER;
  const capable = await chromium.launch({ executablePath: process.env.CHROMIUM, args });
  try {
    for (const own of [capable, browser]) {
      const page = await opened(await own.newContext());
      await rate(page, "Toy Story", 5);
      const onCpu = await shown(page);
      assert.match(await page.textContent("#cpu-time"), /^[\d.]+ ms$/);
      await page.click("#webgpu");
      assert.deepEqual(await shown(page), onCpu);
      assert.equal(await page.isChecked("#webgpu"), own === capable);
      const [id, text] = own === capable ? ["#webgpu-time", / ms$/] : ["#no-webgpu", /no adapter/];
      assert.match(await page.textContent(id), text);
    }
  } finally {
    await capable.close();
  }
});

test("it learns, remembers and keeps to itself", async () => {
  const [context, requests] = [await browser.newContext(), []];
  context.on("request", (request) => requests.push(request));
  const page = await opened(context);
  const before = await titles(page, "recommended");
  const ratings = { "Toy Story": 5, Aladdin: 5, "Pulp Fiction": 1, "<img": 4 };
  for (const [title, stars] of Object.entries(ratings)) await rate(page, title, stars);
  const learned = await shown(page);
  assert.deepEqual(learned.rated, ["Toy Sto 5", "Aladdin 5", "Pulp Fi 1", "<img sr 4"]);
  assert.equal(await page.locator(".title *").count(), 0);
  assert((await titles(page, "recommended")).filter((t) => !before.includes(t)).length >= 3);
  assert(learned.recommended.every((row) => /Predicted \d\.\d$/.test(row)));
  const [first, last] = (await page.getAttribute("#curve", "aria-label")).match(/[\d.]+/g);
  assert(Number(last) < Number(first) / 2);
  assert.match(await page.textContent("#curve"), /Squared error.*Training step/s);
  if (process.env.SCREENSHOT) await page.screenshot({ path: process.env.SCREENSHOT });

  await page.reload();
  assert.deepEqual(await shown(page), learned);
  assert.equal(page.workers().length, 1);
  for (const request of requests) {
    assert.equal(request.method(), "GET");
    assert(request.url().startsWith(url) && !request.url().includes("?"), request.url());
  }
});

test("no rating is lost, and the results follow from those that stand", async () => {
  const one = await opened();
  const [two, nothing] = [await opened(one.context()), await shown(one)];
  await rate(one, "Toy Story", 5);
  await rate(two, "Aladdin", 2);
  const expected = await shown(two);
  assert.deepEqual(expected.rated, ["Toy Sto 5", "Aladdin 2"]);

  await rate(one, "Toy Story", 1);
  await rate(one, "Pulp Fiction", 5);
  await one.reload(); // While it trains.
  assert.deepEqual((await shown(one)).rated, ["Toy Sto 1", "Aladdin 2", "Pulp Fi 5"]);
  await rate(one, "Toy Story", 5);
  await rate(one, "Pulp Fiction", 0);
  assert.deepEqual(await shown(one), expected);

  one.once("dialog", (dialog) => dialog.dismiss());
  await one.click("#forget");
  assert.deepEqual(await shown(one), expected);
  one.once("dialog", (dialog) => dialog.accept());
  await one.click("#forget");
  assert.deepEqual(await shown(one), nothing);
});

test("rows keep still under the pointer and the keyboard", async () => {
  const page = await opened();
  const [before, row] = [await titles(page, "recommended"), firstRow(page, "recommended")];
  const place = await row.boundingBox();
  await star(row, 1).click();
  await settled(page);
  assert.deepEqual([await titles(page, "recommended"), await row.boundingBox()], [before, place]);
  await page.mouse.move(0, 0);
  await page.locator("#recommended").getByText(before[0]).waitFor({ state: "detached" });

  await page.focus("#search");
  const focused = () => page.locator(":focus").getAttribute("aria-label");
  for (let stop = 0; stop < 7; stop++) await page.keyboard.press("Tab");
  const group = page.getByRole("radiogroup", { name: (await titles(page, "recommended"))[0] });
  for (const label of ["1 star", "2 stars"]) {
    await page.keyboard.press("ArrowRight");
    await settled(page);
    assert.equal(await focused(), label);
    assert(await group.first().getByRole("radio", { name: label }).isChecked());
  }

  await page.fill("#search", "amelie");
  assert.match((await titles(page, "found"))[0], /^Am[eé]lie/);
  for (const query of ["oceans eleven", "OCEAN’S eleven", "léon", before[0]]) {
    await page.fill("#search", query);
    assert((await titles(page, "found")).length, query);
  }
  await page.fill("#search", "zzzz");
  assert.match(await page.textContent("#matches"), /No film/);
});

test("a phone has stars for a finger, and the first version's ratings", async () => {
  const phone = { viewport: { width: 360, height: 700 }, isMobile: true, hasTouch: true };
  const page = await (await browser.newContext(phone)).newPage();
  await page.goto(`${url}style.css`);
  await page.evaluate(async () => {
    const opening = indexedDB.open("films");
    const viewer = { ratings: new Map().set(7, 4).set(2, 1), losses: [1], checkpoint: [] };
    opening.onupgradeneeded = () => opening.result.createObjectStore("kept").put(viewer, "viewer");
    await new Promise((resolve) => (opening.onsuccess = resolve));
  });
  await page.goto(url);
  const films = await (await fetch(`${url}films.json`)).json();
  const expected = [`${films[7].slice(0, 7)} 4`, `${films[2].slice(0, 7)} 1`];
  assert.deepEqual((await shown(page)).rated, expected);

  const before = await titles(page, "recommended");
  const target = star(firstRow(page, "recommended"), 5);
  const { width, height } = await target.boundingBox();
  assert(Math.min(width, height) >= 44);
  assert(await page.evaluate(() => document.documentElement.scrollWidth <= 360));
  await target.tap();
  await settled(page);
  assert.deepEqual(await titles(page, "recommended"), before);
  if (process.env.SCREENSHOT) await page.screenshot({ path: `${process.env.SCREENSHOT}.png` });
  await page.tap("#refresh");
  assert(!(await titles(page, "recommended")).includes(before[0]));

  await star(firstRow(page, "rated"), 0).tap();
  await page.reload();
  assert.deepEqual((await shown(page)).rated, [expected[1], `${before[0].slice(0, 7)} 5`]);
});

test("a failed load says so", async () => {
  for (const file of ["films.json", "worker.js", "manifest.json", "threaded.wasm"]) {
    const context = await browser.newContext();
    await context.route(`**/*${file}`, (route) => route.fulfill({ status: 404 }));
    const page = await context.newPage();
    await page.goto(url);
    await page.waitForSelector("body[data-state=failed]");
    assert.match(await page.getByRole("alert").innerText(), /could not be \w+\..*Try again/s, file);
    await context.close();
  }
});
