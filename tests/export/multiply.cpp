// Calls an exported M x K by K x N product of floats, on aligned and on unaligned arrays, and checks every element.

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "product.h"

static void check(tegula_status status) {
    if (status == TEGULA_OK) return;
    std::printf("status %d: %s\n", status, product_last_error());
    std::exit(1);
}

static float *upload(const std::vector<float> &values, int shift, tegula_stream stream) {
    void *buffer;
    check(product_buffer_allocate(&buffer, (values.size() + shift) * sizeof(float)));
    float *start = static_cast<float *>(buffer) + shift;
    check(product_buffer_write(start, values.data(), values.size() * sizeof(float), stream));
    return start;
}

int main() {
    std::vector<float> a(M * K), b(K * N);
    for (int i = 0; i < M * K; ++i) a[i] = i % 7 - 3;
    for (int i = 0; i < K * N; ++i) b[i] = i % 5 - 2;
    tegula_stream stream;
    check(product_use_device(0));
    check(product_stream_create(&stream));
    for (int shift : {0, 1}) {
        std::vector<float> c(M * N, 0.5f);
        float *arrays[] = {upload(a, shift, stream), upload(b, shift, stream), upload(c, shift, stream)};
        check(product(arrays[0], arrays[1], arrays[2], stream));
        check(product_stream_synchronize(stream));
        check(product_buffer_read(c.data(), arrays[2], c.size() * sizeof(float), stream));
        int right = 0;
        for (int i = 0; i < M; ++i) {
            for (int j = 0; j < N; ++j) {
                float sum = 0;
                for (int k = 0; k < K; ++k) sum += a[i * K + k] * b[k * N + j];
                right += c[i * N + j] == sum;
            }
        }
        std::printf("shift %d: %d right\n", shift, right);
        for (float *array : arrays) check(product_buffer_free(array - shift));
    }
    check(product_stream_destroy(stream));
}
