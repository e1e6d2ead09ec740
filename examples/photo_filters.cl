/* Built with PIXEL defined as uchar or ushort. An image is rows of interleaved channels, and each
 * work-item computes one sample. Past the border, the nearest pixel stands in. */

#define JOIN(a, b, c) a##b##c
#define CONVERT(type) JOIN(convert_, type, _sat_rte)

/* Launches are rounded up to whole groups, so the work-items past the image return. */
#define LOCATE                                                                                     \
    int sample = get_global_id(0), y = get_global_id(1);                                           \
    if (sample >= width * channels || y >= height) return;                                         \
    int x = sample / channels, c = sample % channels

#define AT(image, dx, dy)                                                                          \
    image[((size_t)clamp(y + (dy), 0, height - 1) * width + clamp(x + (dx), 0, width - 1)) *      \
              channels + c]

kernel void blur_rows(global const PIXEL *in, global float *out, global const float *weights,
                      int radius, int width, int height, int channels) {
    LOCATE;
    float sum = 0;
    for (int d = -radius; d <= radius; d++) sum += weights[d + radius] * AT(in, d, 0);
    AT(out, 0, 0) = sum;
}

kernel void blur_columns(global const float *in, global float *out, global const float *weights,
                         int radius, int width, int height, int channels) {
    LOCATE;
    float sum = 0;
    for (int d = -radius; d <= radius; d++) sum += weights[d + radius] * AT(in, 0, d);
    AT(out, 0, 0) = sum;
}

/* The magnitude of the Sobel gradient, written over the original. Alpha is left as it is. */
kernel void edges(global const float *in, global PIXEL *image, int width, int height,
                  int channels) {
    LOCATE;
    if (c == 3) return;
    float across = AT(in, 1, -1) + 2 * AT(in, 1, 0) + AT(in, 1, 1) -
                   AT(in, -1, -1) - 2 * AT(in, -1, 0) - AT(in, -1, 1);
    float down = AT(in, -1, 1) + 2 * AT(in, 0, 1) + AT(in, 1, 1) -
                 AT(in, -1, -1) - 2 * AT(in, 0, -1) - AT(in, 1, -1);
    AT(image, 0, 0) = CONVERT(PIXEL)(sqrt(across * across + down * down));
}
