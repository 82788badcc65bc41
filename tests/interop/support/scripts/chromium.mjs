// Drives Chromium. Arguments: its executable, a port to take orders on, then more of its flags.
// An order is a POST of [tab, action, ...arguments], and each tab has cookies of its own.
import http from 'node:http';
import { json } from 'node:stream/consumers';
import { chromium } from 'playwright-core';

const [executablePath, port, ...args] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath, args });
const tabs = new Map();

const actions = {
  open: (page, url) => page.goto(url),
  fill: (page, name, text) => page.locator(`input[name=${name}]`).fill(text),
  evaluate: (page, script) => page.evaluate(script),
  key: (page, key) => page.keyboard.press(key),
  leaveByKey: (page, key) => leave(page, () => page.keyboard.press(key)),
  press: (page, name) => leave(page, () => control(page, name).click()),
  // An application's own scheme loads no page.
  handOver: (page, name, prefix) =>
    Promise.all([
      page.waitForRequest((request) => request.url().startsWith(prefix)),
      control(page, name).click({ noWaitAfter: true }),
    ]).then(([request]) => request.url()),
  async resize(page, width, height, colorScheme) {
    await page.setViewportSize({ width, height });
    await page.emulateMedia({ colorScheme });
  },
  screenshot: (page, path) => page.screenshot({ path, fullPage: true }).then(() => null),
  close: (page) => page.context().close(),
};

const control = (page, name) =>
  page.getByRole('button', { name }).or(page.getByRole('link', { name }));
const leave = (page, act) => Promise.all([page.waitForEvent('load'), act()]).then(() => null);

async function newTab() {
  const context = await browser.newContext({ ignoreHTTPSErrors: true });
  context.setDefaultTimeout(60_000);
  const tab = { page: await context.newPage(), status: 0, blocked: [] };
  tab.page.on('response', (response) => {
    if (response.request().isNavigationRequest()) tab.status = response.status();
  });
  tab.page.on('console', (message) => {
    if (/Content.Security.Policy/i.test(message.text())) tab.blocked.push(message.text());
  });
  return tab;
}

async function obey([name, action, ...rest]) {
  if (!tabs.has(name)) tabs.set(name, await newTab());
  const tab = tabs.get(name);
  const value = await actions[action](tab.page, ...rest);
  const { status, blocked } = tab;
  return { value: action === 'open' ? null : value, url: tab.page.url(), status, blocked };
}

http
  .createServer(async (request, response) => {
    const answer = await obey(await json(request)).catch((error) => ({ error: String(error) }));
    response.end(JSON.stringify(answer));
  })
  .listen(port, '127.0.0.1');
process.on('SIGTERM', () => browser.close().finally(() => process.exit()));
