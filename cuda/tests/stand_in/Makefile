# Builds the tests' stand-in for the NVIDIA driver as $(OUT)/libcuda.so.1. It needs Linux, g++ and AVX2.
OUT ?= ../../../target/stand-in

# The pieces in functions.cu run only as PTX.
KERNELS := $(filter-out %/functions.cu,$(wildcard ../../kernels/*.cu))
HEADERS := $(wildcard ../../kernels/*.cuh *.h) Makefile
OBJECTS := $(KERNELS:../../kernels/%.cu=$(OUT)/%.cu.o) $(patsubst %.cpp,$(OUT)/%.o,$(wildcard *.cpp))
FLAGS := -std=c++17 -O2 -fPIC -fvisibility=hidden -march=x86-64-v3 -ffp-contract=off -fno-math-errno \
	-fno-strict-aliasing -fcf-protection=none -Wall -Werror -Wno-unknown-pragmas
CHECKS := -fsanitize=bounds,alignment,shift,integer-divide-by-zero -fsanitize-undefined-trap-on-error

$(OUT)/libcuda.so.1: $(OBJECTS)
	g++ -shared -Wl,-soname,libcuda.so.1 -o $@ $^

$(OUT)/%.cu.o: ../../kernels/%.cu $(HEADERS) | $(OUT)
	g++ $(FLAGS) $(CHECKS) -Wno-maybe-uninitialized -include device.h -x c++ -c -o $@ $<

$(OUT)/%.o: %.cpp $(HEADERS) | $(OUT)
	g++ $(FLAGS) -ftree-vectorize -c -o $@ $<

$(OUT):
	mkdir -p $@
