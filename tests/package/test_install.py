"""What `cmake --install` gives, used from outside the tree."""

import shutil

import pytest
from installed import BUILD, OUTSIDE, ROOT, needed_by, run

HEADERS = sorted((ROOT / "include").rglob("*.h"))


def is_for_cplusplus(header):
    return "__cplusplus" in header.read_text()


def static_libraries(installed):
    flags = installed.pkg_config("--static", "--libs")
    return ["-l:libfarcopy.a" if flag == "-lfarcopy" else flag for flag in flags]


def test_the_library_and_its_package_carry_the_version(installed):
    version = run(installed.prefix / "bin/farcopy", "--version").split()[1]
    library = (installed.libraries / "libfarcopy.so").resolve()
    assert library.name == f"libfarcopy.so.{version}"
    assert f"soname: [libfarcopy.so.{version.split('.')[0]}]" in run("readelf", "-d", library)
    assert installed.pkg_config("--modversion") == [version]
    assert "Apache License" in (installed.prefix / "share/doc/farcopy/LICENSE").read_text()


def test_no_installed_file_points_into_the_tree(installed):
    for folder in ("cmake/farcopy", "pkgconfig"):
        for file in (installed.libraries / folder).iterdir():
            assert str(ROOT) not in file.read_text()
    for binary in (installed.libraries / "libfarcopy.so", installed.prefix / "bin/farcopy"):
        assert str(BUILD) not in run("readelf", "-d", binary)


@pytest.mark.parametrize(
    "compiler", ["cc -x c -std=c11", "c++ -x c++ -std=c++11"], ids=["c", "cplusplus"]
)
def test_each_header_stands_alone(installed, compiler):
    if not shutil.which(compiler.split()[0]):
        pytest.skip("there is no C++ compiler")
    flags = ["-fsyntax-only", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    flags += installed.pkg_config("--cflags")
    for header in HEADERS:
        # The helpers of the backend kit use C11 atomics, which C++ lacks.
        if compiler.startswith("cc") or header.parent.name != "backend" or is_for_cplusplus(header):
            name = header.relative_to(ROOT / "include")
            run(*compiler.split(), *flags, "-include", name, "/dev/null")


@pytest.mark.parametrize("standard", ["c++11", "c++20"])
def test_far_init_is_clean_in_cplusplus(installed, tmp_path, standard):
    if not shutil.which("c++"):
        pytest.skip("there is no C++ compiler")
    source = tmp_path / "program.cc"
    source.write_text(
        "#include <farcopy/farcopy.h>\n"
        "int main() { far_agent_options options = FAR_INIT(options);\n"
        "return options.size != sizeof options || options.paths || options.threads; }\n"
    )
    flags = [f"-std={standard}", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    run("c++", *flags, *installed.pkg_config("--cflags"), source, "-o", tmp_path / "program")
    run(tmp_path / "program")


def test_shared_through_pkg_config(installed, tmp_path):
    program = installed.compile(tmp_path / "program", *installed.pkg_config("--libs"))
    assert "libfarcopy.so.0" in needed_by(program)
    assert installed.transfer(program)


def test_static_through_pkg_config_has_every_backend(installed, tmp_path):
    program = installed.compile(tmp_path / "program", *static_libraries(installed))
    assert "libfarcopy.so.0" not in needed_by(program)
    assert installed.transfer(program)
    backends = {"local", "ofi", "rdma", "tcp", "gds", "file", "s3"}
    assert {row["backend"] for row in installed.paths().values()} == backends


def test_wholly_static(installed, tmp_path):
    flags = installed.pkg_config("--static", "--libs")
    program = installed.compile(tmp_path / "program", "-static", *flags)
    assert needed_by(program) == []
    assert installed.transfer(program)


@pytest.mark.parametrize(("library", "components"), [("farcopy", ""), ("farcopy_static", "static")])
def test_through_cmake(installed, tmp_path, library, components):
    installed.cmake(OUTSIDE, tmp_path, f"-DLIBRARY={library}", f"-DCOMPONENTS={components}")
    assert ("libfarcopy.so.0" in needed_by(tmp_path / "program")) == (library == "farcopy")
    assert installed.transfer(tmp_path / "program")


def test_cmake_refuses_an_unknown_component(installed, tmp_path):
    with pytest.raises(AssertionError, match="no component 'pigeon'"):
        installed.cmake(OUTSIDE, tmp_path, "-DLIBRARY=farcopy", "-DCOMPONENTS=pigeon")


def test_an_outside_backend_serves_shared_and_static_programs(installed, tmp_path):
    backends = installed.cmake(ROOT / "examples/backend", tmp_path / "backend")
    assert installed.paths(FARCOPY_BACKEND_DIR=backends)["memcpy"]["available"]
    chosen = {"FARCOPY_BACKEND_DIR": backends, "FARCOPY_EXAMPLE_CHUNK_SIZE": "128k"}
    assert "chunks of 131072 bytes" in installed.paths(**chosen)["memcpy"]["detail"]
    listed = run(installed.prefix / "bin/farcopy", "info", "--options", **chosen)
    assert "FARCOPY_EXAMPLE_CHUNK_SIZE=128KiB" in listed
    for flags in (installed.pkg_config("--libs"), ["-rdynamic", *static_libraries(installed)]):
        program = installed.compile(tmp_path / "program", *flags)
        assert installed.transfer(program, FARCOPY_BACKEND_DIR=backends) == "memcpy"
