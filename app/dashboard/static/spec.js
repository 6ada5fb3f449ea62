// Stores chosen samples, offers what the chosen target takes, and keeps the curl command in step.

import { complain, holdUntil, post } from "./forms.js";

// The form is replaced whenever the server renders it anew.
const byId = (id) => document.getElementById(id);
let timer = 0;
let latest = 0;
let latestFile = 0;

async function updateCommand() {
  const body = new FormData(byId("spec"));
  body.delete("samples");
  body.set("action", "curl");
  const own = ++latest;
  let text = "# The service cannot be reached, so the command is not shown.";
  try {
    const headers = { Accept: "application/json" };
    const reply = await fetch(byId("spec").getAttribute("action"), { method: "POST", headers, body });
    if (reply.ok) text = await reply.text();
  } catch {
    // the text above says so
  }
  if (own === latest) byId("curl").textContent = text;
}

/** Only the samples' own part of the form is replaced, so that typing can go on meanwhile. */
async function storeSamples(file) {
  const own = ++latestFile;
  const refuse = (cause) => {
    byId("f-samples").value = "";
    complain(`${file.name} will not be used. ${cause}`);
    return false;
  };
  const limit = Number(byId("chosen-samples").dataset.limit);
  // A browser shows the service's early refusal only as a broken connection.
  if (file.size > limit) {
    return refuse(`It is past the limit of ${limit.toLocaleString("en")} bytes a file.`);
  }
  byId("storing").textContent = `Sending ${file.name}…`;
  const fields = new FormData(byId("spec"));
  fields.set("action", "show");
  const { page, problem } = await post(byId("spec"), fields);
  if (own !== latestFile) return;
  byId("storing").textContent = "";
  const refusal = problem ?? page.querySelector("#errors ul")?.textContent;
  if (refusal) return refuse(refusal);
  const hadFocus = document.activeElement === byId("f-samples");
  byId("chosen-samples").replaceWith(page.getElementById("chosen-samples"));
  if (hadFocus) byId("f-samples").focus();
  byId("spec").dispatchEvent(new Event("input", { bubbles: true }));
}

/** What the user has filled in stays in view, and the server says why it does not apply. */
function offer(id, wanted) {
  const isFilled = (field) => (field.type === "checkbox" ? field.checked : field.value);
  const fields = [...byId(id).querySelectorAll("input")];
  byId(id).hidden = !(wanted || fields.some(isFilled) || fields.includes(document.activeElement));
}

function fit() {
  const takes = byId("f-target").selectedOptions[0].dataset;
  const precision = byId("f-precision");
  for (const option of precision.options) {
    option.disabled = !(option.selected || takes.precisions.split(" ").includes(option.value));
  }
  offer("budget", ["int8", "fp8"].includes(precision.value));
  offer("f-bundles", "bundles" in takes);
}

fit();
document.addEventListener("input", ({ target }) => {
  if (!target.closest("#spec")) return;
  fit();
  clearTimeout(timer);
  timer = setTimeout(updateCommand, 200);
});
document.addEventListener("change", ({ target }) => {
  if (target === byId("f-samples") && target.files.length) holdUntil(storeSamples(target.files[0]));
});
