// Trains the same models in the browser page and on TensorFlow.js's CPU back end, in one Chromium, and prints the
// ratios. Build the page first. The exit status is 1 if nnscript is the slower, or if either fails to learn.
import { execSync } from "node:child_process";
import { existsSync } from "node:fs";
import { join } from "node:path";
import { open, run, site, type } from "../examples/browser/site.js";

const VERSION = "4.22.0";
const EPOCHS = 4;
const CLASSES = 6;

// Each layer is its class and its options, which the two libraries spell alike.
const dense = (units) => ["Dense", { units, activation: "relu" }];
const convolution = (filters) => ["Conv2D", { filters, kernelSize: 3, padding: "same", activation: "relu" }];
const WORKLOADS = {
  "Dense, as in fit_repeatedly": { samples: 8192, shape: [256], layers: [dense(128), dense(64)] },
  "Convolutions on 8×8 images": {
    samples: 512,
    shape: [8, 8, 1],
    layers: [convolution(16), convolution(32), ["Flatten", {}]],
  },
  "LSTM over 16 steps": {
    samples: 1024,
    shape: [16, 8],
    layers: [["LSTM", { units: 32, recurrentActivation: "sigmoid" }]],
  },
};
const HEAD = ["Dense", { units: CLASSES, activation: "softmax" }];

/** Each gives the seconds and the loss of every epoch. The label is which of a sample's last numbers is largest. */
async function ours(page, { samples, shape, layers }) {
  const stack = [...layers, HEAD].map(([name, options]) => `${name}(#${JSON.stringify(options)})`);
  await type(
    page,
    `let x = random_normal([${samples}, ${shape}]);
    let y = one_hot(x.reshape([${samples}, -1])[[.., ${shape.reduce((a, b) => a * b) - CLASSES}..]].argmax(1), ${CLASSES});
    let model = Sequential([Input([${shape}]), ${stack}]);
    model.compile(#{ optimizer: "adam", loss: "categorical_crossentropy" });
    for epoch in 0..${EPOCHS} {
      let started = timestamp();
      let loss = model.fit(x, y, #{ batch_size: 64, verbose: 0 }).loss[0];
      print([started.elapsed, loss]);
    }`,
  );
  const { state, output } = await run(page);
  if (state !== "finished") throw new Error(output);
  return output
    .trim()
    .split("\n")
    .map((line) => JSON.parse(line));
}

async function theirs({ samples, shape, layers, head, epochs }) {
  const { tf } = window;
  tf.enableProdMode();
  await tf.setBackend("cpu");
  const [x, classes] = [tf.randomNormal([samples, ...shape]), head[1].units];
  const rows = x.reshape([samples, -1]);
  const y = tf.oneHot(rows.slice([0, rows.shape[1] - classes]).argMax(1), classes);
  const stack = [...layers, head].map(([name, options]) => tf.layers[name.toLowerCase()](options));
  const model = tf.sequential({ layers: [tf.layers.inputLayer({ inputShape: shape }), ...stack] });
  model.compile({ optimizer: "adam", loss: "categoricalCrossentropy" });
  const results = [];
  while (results.length < epochs) {
    const started = performance.now();
    const { history } = await model.fit(x, y, { batchSize: 64, yieldEvery: "never" });
    results.push([(performance.now() - started) / 1000, history.loss[0]]);
  }
  return results;
}

const home = join(site, `../tfjs-${VERSION}`);
const library = join(home, "node_modules/@tensorflow/tfjs/dist/tf.min.js");
if (!existsSync(library)) {
  execSync(`npm install --silent --ignore-scripts --prefix "${home}" @tensorflow/tfjs@${VERSION}`, {
    stdio: "inherit",
  });
}

const { page, close } = await open();
try {
  await page.locator("#run:enabled").waitFor();
  await page.addScriptTag({ path: library });
  console.log(
    `| An epoch in Chromium ${page.context().browser().version()} | nnscript | TensorFlow.js ${VERSION} | Times as fast | Last losses |`,
  );
  console.log("|---|---|---|---|---|");
  for (const [name, workload] of Object.entries(WORKLOADS)) {
    const results = [
      await ours(page, workload),
      await page.evaluate(theirs, { ...workload, head: HEAD, epochs: EPOCHS }),
    ];
    // The first epoch warms the browser's compilers up.
    const [mine, peer] = results.map((epochs) => Math.min(...epochs.slice(1).map(([seconds]) => seconds)));
    const losses = results.map((epochs) => epochs.at(-1)[1].toFixed(2)).join(" and ");
    console.log(
      `| ${name} | ${(mine * 1000).toFixed(0)} ms | ${(peer * 1000).toFixed(0)} ms | ${(peer / mine).toFixed(1)} | ${losses} |`,
    );
    if (mine > peer || results.some((epochs) => !(epochs.at(-1)[1] < epochs[0][1]))) process.exitCode = 1;
  }
} finally {
  await close();
}
