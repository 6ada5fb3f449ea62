// Follows a job: log lines are appended as they come, and the rest is fetched when it changes.

import { adopt, fetchPage, pause, showConnected, whenVisible } from "./live.js";

const job = document.getElementById("job").dataset;
let last = Number(job.last);
let attempt = Number(job.attempt);
let stale = false;
let refreshing = false;
let ended = !job.events;

const logs = () => document.querySelectorAll(".log");
const scrollToEnd = (log) => (log.scrollTop = log.scrollHeight);

function append({ stage, text }) {
  const log = document.getElementById(`log-${stage}`);
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
  const kept = -Number(job.tail) - 1; // the text ends with a newline
  const added = text.split("\n").slice(kept).map((line) => line.slice(0, Number(job.longest)));
  log.textContent = (log.textContent + added.join("\n")).split("\n").slice(kept).join("\n");
  if (following) scrollToEnd(log);
}

function showStage({ stage, status }) {
  const details = document.getElementById(`stage-${stage}`);
  if (details.dataset.chosen) return;
  details.open = status === "running" || status === "failed";
}

async function refresh() {
  stale = true;
  if (refreshing) return;
  refreshing = true;
  while (stale) {
    stale = false;
    const page = await fetchPage();
    if (page) {
      adopt(page);
      const announcer = document.getElementById("announcer");
      const outcome = document.querySelector("#outcome h2").textContent;
      if (announcer.textContent !== outcome) announcer.textContent = outcome;
    }
    stale ||= !page;
    await pause(page ? 200 : 2000);
  }
  refreshing = false;
}

const handlers = {
  log: append,
  dump: refresh,
  stage(event) {
    showStage(event);
    refresh();
  },
  status({ status }) {
    ended = status !== "queued" && status !== "running";
    refresh();
  },
};

/** Resolves when the stream ends or drops, or when the tab is hidden. */
function listen() {
  const source = new EventSource(`${job.events}?after=${last}`);
  const closing = new AbortController();
  return new Promise((done) => {
    source.onopen = () => showConnected(true);
    source.onerror = done;
    // A browser allows six connections to a host, and tabs in the background would use them up.
    document.addEventListener("visibilitychange", done, { signal: closing.signal });
    for (const [type, handle] of Object.entries(handlers)) {
      source.addEventListener(type, (message) => {
        const event = JSON.parse(message.data);
        last = Number(message.lastEventId);
        if (event.attempt !== attempt) for (const log of logs()) log.textContent = "";
        attempt = event.attempt;
        handle(event);
        if (ended) done();
      });
    }
  }).finally(() => {
    source.close();
    closing.abort();
  });
}

// EventSource reconnects by itself, but gives up for good at one 502 from a proxy.
async function follow() {
  while (!ended) {
    await whenVisible();
    await listen();
    if (ended || document.hidden) continue;
    refresh();
    await pause(1000);
  }
}

for (const log of logs()) {
  const details = log.closest("details");
  details.addEventListener("toggle", () => scrollToEnd(log));
  details.querySelector("summary").addEventListener("click", () => (details.dataset.chosen = "1"));
}
follow();
