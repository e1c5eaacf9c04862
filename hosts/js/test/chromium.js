// node chromium.js INSTALLED [proxy|webgpu] CALLS: make the calls in a page, with the package in that folder.

import { readFile, writeFile } from "node:fs/promises";

import { chromium } from "playwright-core";

import { SOFTWARE_ADAPTER } from "./replay.js";

const [place, calls] = [process.argv[2], process.argv.at(-1)];
const args = process.argv[3] === "webgpu" ? SOFTWARE_ADAPTER : [];
const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args });
const page = await browser.newPage();

async function inPage() {
  // No server: this process answers each request with the file of that path.
  await page.route("**/*", async (route) => {
    const path = decodeURIComponent(new URL(route.request().url()).pathname);
    const imports = {
      "ort-optim": `${place}/node_modules/ort-optim/src/trainer.js`,
      "onnxruntime-web/wasm": `${place}/node_modules/onnxruntime-web/dist/ort.wasm.min.mjs`,
      "onnxruntime-web/webgpu": `${place}/node_modules/onnxruntime-web/dist/ort.webgpu.min.mjs`,
    };
    const body = `<script type="importmap">${JSON.stringify({ imports })}</script>`;
    if (path === "/") return route.fulfill({ body, contentType: "text/html" });
    const contentType = path.endsWith("js") ? "text/javascript" : undefined;
    return route.fulfill({ path, contentType }).catch(() => route.fulfill({ status: 404 }));
  });
  await page.exposeFunction("write", (path, bytes) => writeFile(path, Uint8Array.from(bytes)));
  await page.goto("http://localhost/");
  return page.evaluate(
    async ([folder, text, mode]) => {
      (await import("onnxruntime-web/wasm")).env.wasm.proxy = mode === "proxy";
      const { Trainer } = await import("ort-optim");
      const { replay } = await import(`${folder}/replay.js`);
      const results = await replay(JSON.parse(text), {
        open: (path) => Trainer.open(path, { device: mode === "webgpu" ? mode : "cpu" }),
        read: async (path) => (await fetch(path)).arrayBuffer(),
        write: (path, bytes) => window.write(path, [...bytes]),
      });
      return JSON.stringify(results);
    },
    [place, await readFile(calls, "utf8"), process.argv[3]],
  );
}

try {
  console.log(await inPage());
} finally {
  await browser.close();
}
