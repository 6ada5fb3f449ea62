"""The web pages: Jinja templates, one stylesheet, and JavaScript that only adds to them.

The pages load nothing from another host, follow the system's light or dark theme, and work by
keyboard and at a phone's width. Without JavaScript they lose only the live updates, dragging a
file in, the copy buttons, the graph viewer, and some of what a form keeps.

To add a page, put its routes in `pages/`, and list the roles that they need in `site.py`. Take a
job through `access.TheJob`, which finds it only within the caller's project. In a template, start
each address with `root` or make it with `link`, so that the page works under a path prefix.

The server renders everything. A live page fetches itself again, and `static/live.js` takes over the
elements that are marked `data-live`. Only log lines are drawn from the event stream.

A form is a `forms.Form`, which the macro `post` renders. Its route does the work inside
`once.once`, which stores where the first request led, so that a repeat leads there too.
`static/forms.js` posts the form in the background, and keeps what was typed.

`pytest tests/dashboard` needs Chromium and nginx (`apt-get install chromium nginx-light`). It fails
on a console error, on a request to another host, and on a serious axe-core violation in either
theme or at a width of 390 px.
"""
