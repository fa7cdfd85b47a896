// Opens a folder in transformers.js, and prints its answer. Copy it to where npm installed that library.
//
//     node loaders.mjs PIPELINE FOLDER DTYPE TEXT_OR_RAW_FLOAT32_FILE
import { existsSync, readFileSync } from "node:fs";

process.env.ORT_DISABLE_TELEMETRY = "1";
const { env, pipeline } = await import("@huggingface/transformers");
env.allowRemoteModels = false;

const [task, folder, dtype, given] = process.argv.slice(2);
const subfolder = existsSync(`${folder}/onnx`) ? "onnx" : "";
const run = await pipeline(task, folder, { dtype, subfolder });
const hears = task === "automatic-speech-recognition";
const input = hears ? new Float32Array(new Uint8Array(readFileSync(given)).buffer) : given;
const answer = await run(input, { max_new_tokens: 40, do_sample: false, pooling: "mean", normalize: true });
console.log(JSON.stringify(answer.tolist?.() ?? answer));
