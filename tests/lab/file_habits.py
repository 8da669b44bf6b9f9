"""Does to its folder what scripts do, and prints what it then sees."""

# ruff: noqa: PTH100, PTH101, PTH102, PTH103, PTH104, PTH105, PTH107, PTH109, PTH110
# ruff: noqa: PTH115, PTH116, PTH123, PTH202, PTH207, PTH208, PTH211
import glob
import importlib
import os
import pickle
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from pathlib import Path


def show(what):
    found = {str(p): p.read_bytes()[:12] if p.is_file() else None for p in Path().rglob("*")}
    print(what, sorted(found.items()), sorted(os.listdir("runs")), sorted(glob.glob("*/*.txt")))


def fails(call, *arguments):
    try:
        call(*arguments)
    except OSError as error:
        print(error)
    else:
        print("no error from", call.__name__)


sys.dont_write_bytecode = True
with open("runs/log.txt", "a") as log:
    print(log.name, log.write(" and more"), os.path.getsize("runs/log.txt"))
Path("runs/last.pt").write_text("new")
Path("latest/via-link.txt").write_text("through a link")
with open("runs/best.pt", "r+b") as file:
    file.write(b"B")
os.makedirs("new/deep")
Path("new/deep/a.tmp").write_text("a")
os.replace("new/deep/a.tmp", "new/a.txt")
descriptor, name = tempfile.mkstemp()
os.close(descriptor)
os.replace(name, "from-tmp.txt")
show("written")

fails(os.mkdir, "runs")
fails(open, "runs/last.pt", "x")
fails(open, "absent/file", "w")
fails(os.rmdir, "runs")
fails(os.remove, "absent")
fails(os.rename, "absent", "other")
fails(os.rename, "new", "runs")
fails(os.listdir, "absent")
fails(os.stat, "")

os.remove("runs/best.pt")
fails(open, "runs/best.pt")
os.rename("runs", "runs.old")
print(os.path.exists("runs"), os.path.exists("latest"), os.path.lexists("latest"))
os.mkdir("runs")
show("renamed")

shutil.copytree("runs.old", "runs/copy")
shutil.rmtree("runs.old")
shutil.rmtree("data")
os.mkdir("data")
os.remove("latest")
os.symlink("runs/copy", "latest")
os.link("notes.txt", "linked.txt")
Path("linked.txt").write_text("both")
os.chmod("notes.txt", 0o600)
os.truncate("notes.txt", 3)
print(os.readlink("latest"), sorted(os.listdir("latest")), oct(os.stat("notes.txt").st_mode))
show("replaced")

home = os.getcwd()
os.chdir("new/deep")
Path("../../data/helper.py").write_text("answer = 42")
print(os.path.relpath(os.getcwd(), home), os.path.relpath(os.path.abspath("x"), home))
os.chdir(home)
sys.path.append("data")
print(importlib.import_module("helper").answer, pickle.loads(pickle.dumps(open)) is open)
with tarfile.open("all.tar", "w") as archive:
    archive.add("new")
with tarfile.open("all.tar") as archive:
    print(archive.getnames())
with sqlite3.connect("data/rows.db") as rows:
    rows.execute("create table rows (n)")
show("ended")
