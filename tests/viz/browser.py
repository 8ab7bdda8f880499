"""Chromium, driven through its DevTools pipe: real clicks and keys, at any size, with no waiting by the clock."""

import json
import os
import select
import shutil
import subprocess
import sys

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--headless", "--remote-debugging-pipe", "--disable-gpu", "--disable-quic", "--no-first-run"]
FLAGS += ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-extensions"]
FLAGS += ["--disable-smooth-scrolling", "--disable-features=BackForwardCache", "--disable-dev-shm-usage"]
FLAGS += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
PATIENCE = 180  # seconds, for a browser that has hung
KEYS = {"Tab": 9, "Enter": 13, "Escape": 27, " ": 32, "ArrowRight": 39, "+": 187}

# Chromium reads descriptor 3 and writes 4.
LAUNCH = "import os, sys; os.dup2(0, 3); os.dup2(1, 4); os.dup2(2, 1); os.execv(sys.argv[1], sys.argv[1:])"
HELPERS = """
var one = (selector) => document.querySelector(selector);
var all = (selector) => [...document.querySelectorAll(selector)];
var node = (name) => all("#graph [role=button]").find((part) => part.getAttribute("aria-label") === name);
var box = (part) => part.getBoundingClientRect().toJSON();
var cells = (selector) => all(selector + " tbody tr").map((row) => [...row.cells].map((cell) => cell.textContent));
"""


class Browser:
    def __init__(self, profile):
        command = [sys.executable, "-S", "-c", LAUNCH, CHROMIUM, *FLAGS, f"--user-data-dir={profile}"]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0)
        self.buffer, self.count, self.session, self.events = b"", 0, {}, []
        target = self.send("Target.createTarget", url="about:blank")["targetId"]
        self.session = {"sessionId": self.send("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]}
        for domain in ("Page", "Runtime", "Log"):
            self.send(f"{domain}.enable")
        self.send("Emulation.setFocusEmulationEnabled", enabled=True)
        self.send("Page.addScriptToEvaluateOnNewDocument", source=HELPERS)

    def close(self):
        self.process.stdin.close()  # at which it quits
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            self.process.stdout.close()

    def _receive(self):
        while b"\0" not in self.buffer:
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], "the browser has hung"
            assert (more := self.process.stdout.read(2**20)), "the browser has quit"
            self.buffer += more
        message, self.buffer = self.buffer.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def send(self, method, **params):
        self.count += 1
        request = {"id": self.count, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        while (reply := self._receive()).get("id") != self.count:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def _load(self, method, **params):
        start = len(self.events)
        self.send(method, **params)
        while not any(event.get("method") == "Page.loadEventFired" for event in self.events[start:]):
            self._receive()
        self.settle()

    def open(self, path, width=1400, height=900, dark=False):
        self.send("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.send("Emulation.setEmulatedMedia", features=[scheme])
        self._load("Page.navigate", url=f"{path.as_uri()}?{self.count}")  # a new visit, and no reload

    def back(self):
        history = self.send("Page.getNavigationHistory")
        self._load("Page.navigateToHistoryEntry", entryId=history["entries"][history["currentIndex"] - 1]["id"])

    def faults(self):
        """The script errors and refused requests since the last call."""
        events, self.events = self.events, []
        return [x["params"] for x in events if x.get("method") in ("Runtime.exceptionThrown", "Log.entryAdded")]

    def __call__(self, script):
        found = self.send("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in found, found
        return found["result"].get("value")

    def settle(self):
        self("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def until(self, condition):
        self(f"new Promise((done) => (function poll() {{ ({condition}) ? done() : requestAnimationFrame(poll) }})())")

    def mouse(self, kind, x, y):
        self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", buttons=1, clickCount=1)

    def click(self, element):
        """On whatever lies at the middle of an element, which is given as a script."""
        place = self(f"({element}).scrollIntoView({{block: 'nearest', inline: 'nearest'}}), box({element})")
        for kind in ("mousePressed", "mouseReleased"):
            self.mouse(kind, place["x"] + place["width"] / 2, place["y"] + place["height"] / 2)

    def choose(self, name):
        self.click(f"node({json.dumps(name)})")

    def press(self, key):
        typed = {"text": key} if len(key) == 1 else {"text": "\r"} if key == "Enter" else {}
        self.send("Input.dispatchKeyEvent", type="keyDown", key=key, windowsVirtualKeyCode=KEYS[key], **typed)
        self.send("Input.dispatchKeyEvent", type="keyUp", key=key, windowsVirtualKeyCode=KEYS[key])

    def type(self, selector, text):
        self(f"one({selector!r}).focus(), one({selector!r}).select()")
        self.send("Input.insertText", text=text)

    def slide(self, step):
        """Moves the replay's slider, and returns what the page then says."""
        self(f"one('#step').value = {step}; ['input', 'change'].map((x) => one('#step').dispatchEvent(new Event(x)))")
        return self("one('#status').innerText")

    def lit(self, mark):
        return self(f"all('#graph .{mark}').map((part) => part.getAttribute('aria-label') ?? part.id)")
