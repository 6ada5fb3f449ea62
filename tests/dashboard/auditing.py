"""What must hold on every page."""

from axe_playwright_python.sync_playwright import Axe

MARKUP = "\"'><img src=x id=injected></textarea></title></pre>&amp;"
WIDE, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}
# Every rule runs once, and again where the theme or the layout can change its answer.
OF_LAYOUT = ["button-name", "label", "link-name", "scrollable-region-focusable"]
LOOKS = {
    "light": ("light", WIDE, {}),
    "dark": ("dark", WIDE, {"runOnly": ["color-contrast", "link-in-text-block"]}),
    "phone": ("light", PHONE, {"runOnly": OF_LAYOUT}),
}
AXE = Axe().axe_script
# Netron disables eval, which axe needs. It is not a page of ours.
AXE_OPTIONS = {"resultTypes": ["violations"], "iframes": False}
UNFOLD = "document.querySelectorAll('details').forEach((details) => (details.open = true))"


def faults_of(page):
    page.evaluate(UNFOLD)
    page.evaluate(AXE)
    faults = []
    for look, (scheme, size, only) in LOOKS.items():
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size(size)
        found = page.evaluate("async (o) => (await axe.run(o)).violations", AXE_OPTIONS | only)
        faults += [
            (page.url, look, violation["id"], violation["nodes"][0]["html"][:200])
            for violation in found
            if violation["impact"] in ("serious", "critical")
        ]
        if page.evaluate("document.documentElement.scrollWidth") > size["width"]:
            faults.append((page.url, look, "is wider than the window"))
    return faults
