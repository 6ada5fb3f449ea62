// Shows each node's line in Netron's sidebar, as an attachment, since model.onnx does not hold it.

const entries = new Map();
for (const { shared, nodes } of JSON.parse(document.getElementById("origins").textContent)) {
  for (const { name: target, ...own } of nodes) {
    for (const [name, value] of Object.entries({ ...shared, ...own })) {
      // Two branches may each have a node of one name, and Netron finds a node by its name.
      const key = JSON.stringify([target, name]);
      if (!entries.has(key)) entries.set(key, { kind: "node", target, name, values: new Set() });
      entries.get(key).values.add(value);
    }
  }
}

// Netron has no event for a model that has opened.
const waiting = setInterval(() => {
  const model = window.__view__?.model;
  if (!model) return;
  clearInterval(waiting);
  model.attachment.metadata.open(
    [...entries.values()].map(({ values, ...entry }) => ({ ...entry, value: [...values].join(" or ") })),
  );
}, 10);
