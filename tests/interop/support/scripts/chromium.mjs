// Drives Chromium. Arguments: its executable, a port to take orders on, then more of its flags.
// An order is a POST of [tab, action, ...arguments], and each tab has cookies of its own,
// unless it was opened `beside` another.
import http from 'node:http';
import { json } from 'node:stream/consumers';
import axe from 'axe-core';
import { chromium } from 'playwright-core';

const [executablePath, port, ...args] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath, args });
const tabs = new Map();

const actions = {
  open: (page, url) => page.goto(url).then(() => null),
  back: (page) => page.goBack().then(() => null),
  reload: (page) => page.reload().then(() => null),
  beside: async (page, name) => void tabs.set(name, await newTab(page.context())),
  // The browser keeps its cookies, and its pages run no script from now on.
  async withoutScript(page) {
    const session = await page.context().newCDPSession(page);
    await session.send('Emulation.setScriptExecutionDisabled', { value: true });
  },
  cookies: (page) => page.context().cookies(),
  clearCookies: (page, name) => page.context().clearCookies({ name: new RegExp(name) }),
  click: (page, selector) => page.locator(selector).first().click(),
  // Two clicks on one spot, whatever is there at the second. With `gap` 0 the first has no answer yet.
  async doubleClick(page, name, gap) {
    await control(page, name).first().hover();
    // Animations stand still meanwhile, so that a busy machine cannot turn this into two slow clicks.
    const session = await page.context().newCDPSession(page);
    await session.send('Animation.enable');
    await session.send('Animation.setPlaybackRate', { playbackRate: 0 });
    const loaded = page.waitForEvent('load');
    await page.mouse.down().then(() => page.mouse.up());
    if (gap) await loaded.then(() => page.waitForTimeout(gap));
    await page.mouse.down().then(() => page.mouse.up());
    await loaded;
    await page.waitForLoadState('networkidle');
    await session.send('Animation.setPlaybackRate', { playbackRate: 1 });
    await session.detach();
  },
  // Returns the violations of WCAG 2.2 AA and of axe's best practices.
  async audit(page) {
    if (!(await page.evaluate('!!window.axe'))) await page.evaluate(axe.source);
    const options = { preload: false, rules: { 'target-size': { enabled: true } } };
    const { violations } = await page.evaluate((options) => window.axe.run(options), options);
    return violations.map(({ id, nodes }) => `${id}: ${nodes.map((node) => node.html)}`);
  },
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

async function newTab(context) {
  context ??= await browser.newContext({ ignoreHTTPSErrors: true });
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
  return { value, url: tab.page.url(), status, blocked };
}

http
  .createServer(async (request, response) => {
    const answer = await obey(await json(request)).catch((error) => ({ error: String(error) }));
    response.end(JSON.stringify(answer));
  })
  .listen(port, '127.0.0.1');
process.on('SIGTERM', () => browser.close().finally(() => process.exit()));
