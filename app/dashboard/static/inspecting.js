// Goes on to the form once a worker has read the file.

import { adopt, fetchPage, pause, whenVisible } from "./live.js";

async function wait() {
  for (;;) {
    await whenVisible();
    const page = await fetchPage();
    if (page && !page.getElementById("inspecting")) return location.reload();
    if (page) adopt(page);
    await pause(500);
  }
}

wait();
