<% macro checkout(depth=None) %>
- uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
  with:
    persist-credentials: false
<% if depth %>
    fetch-depth: << depth >> # the base too, for `tolbot run --against`
<% endif %>
<% endmacro %>

<% macro python(version="3.11", condition=None) %>
- uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
<% if condition %>
  if: << condition >>
<% endif %>
  with:
    python-version: "<< version >>"
<% endmacro %>

<% macro tolbot(source) %>
- name: Install tolbot
<% if source.is_here %>
  uses: ./ # zizmor: ignore[self-repository] act and actionlint do not read `$/`
<% elif source.action %>
  uses: << source.action >>
<% elif source.repository %>
  run: python -m pip install --quiet "git+<< source.repository >>@<< source.commit >>"
<% else %>
  # tolbot did not know where it came from. `tolbot init --repository URL --commit SHA` writes that here.
  env:
    TOLBOT_SOURCE: ${{ vars.TOLBOT_SOURCE }}
  run: |
    python -m pip install --quiet "git+${TOLBOT_SOURCE:?Set this Actions variable to URL@COMMIT of tolbot}"
<% endif %>
<% endmacro %>

<# For the jobs that can write. They have no checkout, or one of the default branch in tolbot's own repository. #>
<% macro trusted(source) %>
<% if source.is_here %>
<< checkout() | trim >>
<% endif %>
<< python() | trim >>
<< tolbot(source) | trim >>
<% endmacro %>

<% macro upload(name, path, condition, absent, id=None) %>
- uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
<% if id %>
  id: << id >>
<% endif %>
  if: ${{ << condition >> }}
  with:
    name: << name >>
    path: << path >>
    if-no-files-found: << absent >>
<% endmacro %>

<% macro upload_pages() %>
<< upload("accuracy-report-${{ github.run_attempt }}", "${{ runner.temp }}/tolbot-pages", "!cancelled()", "ignore") | trim >>
<% endmacro %>

<% macro env(project) %>
<% if project.folder %>

env:
  TOLBOT_PROJECT: << project.folder | quoted >>
<% endif %>
<% endmacro %>

<% macro reporter_permissions() %>
permissions:
  actions: read # the results
  contents: read
  issues: write # the issue while the default branch is red
  pull-requests: write # the comment
  statuses: write # the verdict
<% endmacro %>
