// The list follows the jobs.

import { adopt, fetchPage, pause, whenVisible } from "./live.js";

const list = document.getElementById("list");
let pressed = false;
for (const type of ["pointerdown", "pointerup", "pointercancel"]) {
  document.addEventListener(type, () => (pressed = type === "pointerdown"));
}

function isInUse() {
  const selection = getSelection();
  return pressed || (!selection.isCollapsed && list.contains(selection.anchorNode));
}

async function follow() {
  for (;;) {
    await pause(2000);
    await whenVisible();
    const page = await fetchPage();
    if (!page) continue;
    if (Boolean(list) !== Boolean(page.getElementById("list"))) {
      // The first job has come, or the last has gone. An upload must not be cut short for that.
      if (!document.querySelector("#sending:not([hidden])")) location.reload();
    } else if (list && !isInUse()) {
      adopt(page);
    }
  }
}

if (!list || "live" in list.dataset) follow();
