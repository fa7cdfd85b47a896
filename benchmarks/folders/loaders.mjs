// Opens a folder in transformers.js, and prints its answer. Copy it to where npm installed that library.
//
//     node loaders.mjs PIPELINE FOLDER DTYPE,... TEXT_OR_CHAT_AS_JSON_OR_RAW_FLOAT32_FILE
//
// It prints one line for each dtype. "default" leaves the choice to the folder's config.
import { existsSync, readFileSync } from "node:fs";

process.env.ORT_DISABLE_TELEMETRY = "1";
const { env, pipeline } = await import("@huggingface/transformers");
env.allowRemoteModels = false;

const [task, folder, dtypes, given] = process.argv.slice(2);
const subfolder = existsSync(`${folder}/onnx`) ? "onnx" : "";
const hears = task === "automatic-speech-recognition";
const text = given.startsWith("[") ? JSON.parse(given) : given;
const input = hears ? new Float32Array(new Uint8Array(readFileSync(given)).buffer) : text;
for (const dtype of dtypes.split(",")) {
  const run = await pipeline(task, folder, dtype === "default" ? { subfolder } : { dtype, subfolder });
  const answer = await run(input, { max_new_tokens: 40, do_sample: false, pooling: "mean", normalize: true });
  console.log(JSON.stringify(answer.tolist?.() ?? answer));
}
