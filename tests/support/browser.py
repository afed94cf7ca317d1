"""Headless Chromium, driven through Selenium."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
]


class Browser(webdriver.Chrome):
    def all(self, selector):
        return self.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        return self.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """The text of the matching elements that are shown, all read at one moment."""
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter((each) => each.checkVisibility()).map((each) => each.textContent)"""
        return self.execute_script(script, selector)

    def wait_for(self, selector, text=""):
        """Waits until such an element is shown with `text` in it, and is not empty."""
        WebDriverWait(self, 60, poll_frequency=0.05).until(
            lambda _: any(each and text in each for each in self.texts(selector)),
            f"no {selector} says {text!r}",
        )

    def emulate(self, width, height=900, scheme="light", scale=1):
        screen = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


@contextmanager
def running_browser(*flags):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert program and driver, "Chromium is missing: apt install chromium chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # Chromium's sandbox does not start as root.
    for flag in [*FLAGS, *flags, *(["--no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(flag)
    # Given the driver's path, Selenium downloads nothing.
    with Browser(options, webdriver.ChromeService(driver)) as browser:
        yield browser
