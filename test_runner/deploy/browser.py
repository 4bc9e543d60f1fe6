"""The console in headless Chromium. Things are found by their labels, as a user finds them."""

import contextlib
import re
import shutil

from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys

from fixtures.wait import wait_until

# Chromium takes this name for loopback. Unlike localhost it is no secure context, so the page has
# no navigator.clipboard, as on plain http to another machine.
OTHER_HOST = "console.test"

# An open dialog makes the rest of the page inert.
_FIND = """
const [selector, name, region] = arguments;
const root = document.querySelector("dialog[open]") ?? document;
const within = region ? `[aria-label="${region}"]` : "";
const nameOf = (it) => it.ariaLabel ?? (it.labels?.[0] ?? it).textContent.trim();
return [...root.querySelectorAll(`${within} :is(${selector})`)].find((it) => nameOf(it) === name)"""
_ROWS = """
const rows = document.querySelectorAll(`section[aria-label="${arguments[0]}"] tbody tr`);
return [...rows].map((row) => [...row.cells].map((cell) => cell.innerText.trim()))"""


class Console:
    def __init__(self, driver, url):
        self.driver = driver
        self.url = url
        self.allowed = []

    def script(self, text, *arguments):
        return self.driver.execute_script(text, *arguments)

    def open(self, place=""):
        self.driver.get(f"{self.url}/#/{place}")

    def sign_in(self, token):
        self.fill("Token", token + Keys.ENTER)
        self.find("button", "Sign out")

    def find(self, selector, name, region=None):
        return wait_until(lambda: self.script(_FIND, selector, name, region), f'"{name}"', 30)

    def click(self, name, region=None):
        self.find("a, button, label, summary", name, region).click()

    def fill(self, label, text):
        field = self.find("input", label)
        field.send_keys(Keys.CONTROL, "a")
        field.send_keys(Keys.DELETE, text)

    def choose(self, label, option):
        self.find("select", label).send_keys(option)

    def submit(self, name):
        """Presses a dialog's button, and waits until the dialog has closed or the next has come."""
        button = self.find("button", name)
        button.click()

        def is_over():
            assert not (error := self.text("dialog [role=alert]")), error
            try:
                return not button.is_displayed()
            except StaleElementReferenceException:
                return True

        wait_until(is_over, f'"{name}" to end')

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def focused(self):
        return self.driver.switch_to.active_element.accessible_name

    def tab_to(self, name):
        self.find("a, button, input", name)
        for _ in range(60):
            if self.focused() == name:
                return
            self.press(Keys.TAB)
        raise AssertionError(f'the Tab key does not reach "{name}"')

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(it => it.innerText)"
        return self.script(script, selector)

    def text(self, selector="body"):
        return "\n".join(self.texts(selector))

    def await_text(self, text, selector="body"):
        try:
            wait_until(lambda: text in self.text(selector), f'"{text}" in {selector}')
        except TimeoutError as error:
            error.add_note(f"The page says:\n{self.text()}")
            raise

    def rows(self, card):
        """The cells of a card's table, by the first of each row."""
        return {first: rest for first, *rest in self.script(_ROWS, card)}

    def copy(self, label):
        """Presses a Copy button, and returns what pasting then gives."""
        self.click(f"Copy {label}")
        self.await_text("Copied", f'[aria-label="{label}"]')
        area = self.script(
            """const area = document.createElement("textarea");
            (document.querySelector("dialog[open]") ?? document.body).append(area);
            return area"""
        )
        area.send_keys(Keys.CONTROL, "v")
        return self.script("arguments[0].remove(); return arguments[0].value", area)

    def requests(self, part=""):
        """The times at which the page has asked for URLs with this in them."""
        script = """return performance.getEntriesByType("resource")
            .filter((it) => it.name.includes(arguments[0])).map((it) => it.startTime)"""
        return self.script(script, part)

    def allow_log(self, *patterns):
        self.allowed.extend(patterns)

    def check_log(self):
        """Chromium logs every uncaught error, violation of the policy, and failed request."""
        lines = [entry["message"] for entry in self.driver.get_log("browser")]
        surprises = [it for it in lines if not any(re.search(p, it) for p in self.allowed)]
        assert not surprises, "\n".join(surprises)


@contextlib.contextmanager
def console_of(cluster, work_dir, host="127.0.0.1"):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    for flag in [
        "headless",
        "no-sandbox",
        "no-proxy-server",
        "lang=en-US",
        "hide-scrollbars",
        "window-size=1360,1220",
        f"user-data-dir={work_dir}/chromium",
        f"host-resolver-rules=MAP {OTHER_HOST} 127.0.0.1",
    ]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        # A zone that is not UTC shows whether times are converted.
        driver.execute_cdp_cmd("Emulation.setTimezoneOverride", {"timezoneId": "Europe/Berlin"})
        console = Console(driver, cluster.status()["api"].replace("127.0.0.1", host))
        console.open()
        yield console
        console.check_log()
