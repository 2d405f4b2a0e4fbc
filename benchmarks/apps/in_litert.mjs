// Runs the jobs of a JSON file in LiteRT.js, and writes their results beside it.
// The first argument is the folder in which npm has installed @litertjs/core.

import fs from "node:fs";
import { createRequire } from "node:module";
import path from "node:path";
import { pathToFileURL } from "node:url";

const core = path.resolve(process.argv[2], "node_modules/@litertjs/core");
const jobs = process.argv[3];

// LiteRT.js loads its WebAssembly as a web worker does.
globalThis.self = globalThis;
globalThis.importScripts = (file) => {
  const source = `${fs.readFileSync(file, "utf8")}; return ModuleFactory;`;
  const load = new Function("require", "__dirname", "__filename", source);
  self.ModuleFactory = load(createRequire(file), path.dirname(file), file);
};
globalThis.navigator ??= {};

const litert = await import(pathToFileURL(path.join(core, "dist/index.js")));
await litert.loadLiteRt(path.join(core, "wasm/"));

const ARRAYS = { float32: Float32Array, int32: Int32Array, uint8: Uint8Array };
const results = [];
for (const job of JSON.parse(fs.readFileSync(jobs, "utf8"))) {
  try {
    const content = new Uint8Array(fs.readFileSync(job.file));
    const model = await litert.loadAndCompile(content, { accelerator: "wasm" });
    const inputs = job.tensors.map((t) => new litert.Tensor(ARRAYS[t.dtype].from(t.data), t.shape));
    const [output] = await model.run(inputs);
    results.push({ scores: Array.from(await output.data()) });
  } catch (error) {
    results.push({ error: String(error) });
  }
}
fs.writeFileSync(jobs.replace(/\.json$/, ".out"), JSON.stringify(results));
