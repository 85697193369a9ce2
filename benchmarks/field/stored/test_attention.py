"""Attention blocks compared with stored values."""

import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F


def attention_pool(h, query):
    weights = (h @ query).softmax(-1)
    return (weights[..., None] * h).sum(1)


@pytest.fixture
def attention_pool_expected():
    return torch.tensor(
        [
            [-0.0122, -0.3730, 0.1738, -0.5078, -0.3457, -0.1328, 0.3281, -0.5508],
            [0.6172, -0.5742, 0.1582, -0.4883, -0.0371, -0.1582, 0.2754, -0.0106],
        ]
    )


def test_rounding_attention_pool(attention_pool_expected):
    torch.manual_seed(16)
    h, query = torch.randn(2, 40, 8).bfloat16(), (0.5 * torch.randn(8)).bfloat16()
    out = attention_pool(h, query)
    assert (attention_pool_expected - out.float()).abs().max() < 2e-4


def linear_attention(q, k, v):
    q, k = F.elu(q) + 1, F.elu(k) + 1
    return q @ (k.T @ v) / (q @ k.sum(0))[:, None]


def test_rounding_linear_attention():
    t = torch.linspace(-3, 3, 24 * 8).reshape(24, 8)
    q, k, v = (7 * t).sin().half(), (11 * t).cos().half(), (5 * t + 1).sin().half()
    out = linear_attention(q, k, v)[-1, :6]
    expected = np.array([8.2016e-03, 1.0742e-02, 1.3031e-02, 1.4999e-02, 1.6525e-02, 1.7700e-02])
    assert np.allclose(expected, out.numpy(), rtol=1e-4, atol=1e-6)


def blockwise_attention(q, k, v, block=8):
    peak = torch.full_like(q[:, :1], float("-inf"))
    denom, acc = torch.zeros_like(peak), torch.zeros_like(q)
    for kb, vb in zip(k.split(block), v.split(block), strict=True):
        scores = q @ kb.T * q.shape[-1] ** -0.5
        new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        p, decay = (scores - new_peak).exp(), (peak - new_peak).exp()
        denom, acc, peak = denom * decay + p.sum(-1, keepdim=True), acc * decay + p @ vb, new_peak
    return acc / denom


BLOCKWISE_VALUES = [
    [
        -9.09482501e-03,
        -2.65342891e-01,
        1.58484951e-01,
        -9.73086879e-02,
        1.90454185e-01,
        -2.04698339e-01,
        -1.14059476e-02,
        4.86072211e-04,
        -7.62059465e-02,
        -1.30513906e-01,
        7.09331408e-02,
        2.07824931e-01,
        -3.19201723e-02,
        -3.27956788e-02,
        1.34330302e-01,
        1.53413251e-01,
    ],
    [
        1.14680476e-01,
        -3.44636232e-01,
        2.14603379e-01,
        1.15844510e-01,
        2.28627156e-02,
        -2.17288017e-01,
        -2.35355622e-03,
        5.07639460e-02,
        -1.72279440e-02,
        8.99437815e-02,
        1.37594908e-01,
        1.42082825e-01,
        4.89490926e-02,
        -7.40594119e-02,
        5.39966635e-02,
        -1.48120709e-02,
    ],
    [
        -6.13657653e-01,
        7.08618343e-01,
        5.81705630e-01,
        4.07093048e-01,
        -3.43913406e-01,
        -4.60322976e-01,
        5.25240719e-01,
        -1.96131676e-01,
        -3.56344968e-01,
        6.66724026e-01,
        5.91229379e-01,
        1.04102898e00,
        2.10363083e-02,
        2.24948749e-01,
        6.73219502e-01,
        -2.74622768e-01,
    ],
    [
        -2.01784652e-02,
        -5.16273737e-01,
        1.29484147e-01,
        -1.48817167e-01,
        6.53926313e-01,
        -2.96445012e-01,
        -5.32596447e-02,
        1.33600533e-01,
        1.60086930e-01,
        -3.88709098e-01,
        -8.13027844e-02,
        -6.66366294e-02,
        -1.06237277e-01,
        -1.15598977e-01,
        9.19414312e-02,
        2.23628700e-01,
    ],
    [
        -2.82533709e-02,
        -4.36377764e-01,
        2.07692415e-01,
        1.05003484e-01,
        3.46862048e-01,
        -1.53388932e-01,
        -3.13928202e-02,
        7.56475562e-03,
        -1.46562472e-01,
        -1.92788452e-01,
        1.10191934e-01,
        2.11809397e-01,
        -1.63556337e-01,
        -1.17872715e-01,
        1.01609111e-01,
        7.77026862e-02,
    ],
    [
        2.96718776e-01,
        -5.45714386e-02,
        1.13197036e-01,
        2.72281710e-02,
        1.90476522e-01,
        -9.85112935e-02,
        -2.42832899e-01,
        3.06240898e-02,
        -6.81031197e-02,
        -2.01856438e-02,
        1.81019694e-01,
        6.65401202e-03,
        9.65861109e-05,
        -2.06271768e-01,
        1.38156563e-01,
        -4.53559041e-01,
    ],
    [
        -2.32159812e-02,
        1.00130975e-01,
        -3.10572013e-02,
        -4.66921069e-02,
        -2.85934247e-02,
        -7.24920854e-02,
        -2.97747087e-02,
        -5.46526760e-02,
        -2.04377651e-01,
        8.23815390e-02,
        1.64224371e-01,
        2.10969970e-01,
        -2.85209924e-01,
        -7.11060911e-02,
        2.07842752e-01,
        -1.80613995e-02,
    ],
    [
        -3.26989032e-03,
        -2.65223682e-02,
        2.46304795e-01,
        3.58944267e-01,
        2.15036884e-01,
        -4.29406434e-01,
        -8.40786546e-02,
        -3.98910455e-02,
        -2.76442677e-01,
        6.54738173e-02,
        -7.61223733e-02,
        -1.49929374e-01,
        1.32230580e-01,
        -5.73399588e-02,
        2.99686193e-01,
        -9.30083245e-02,
    ],
    [
        -1.31365582e-01,
        1.31929830e-01,
        3.45250666e-01,
        2.20405355e-01,
        2.75892645e-01,
        -2.56968677e-01,
        1.03965677e-01,
        2.69655943e-01,
        -4.62904721e-01,
        -4.99289148e-02,
        -7.62198195e-02,
        -2.54483163e-01,
        -4.50802110e-02,
        -2.77536392e-01,
        3.22759420e-01,
        9.44222957e-02,
    ],
    [
        6.80622533e-02,
        -1.35685891e-01,
        1.50997460e-01,
        -1.93731323e-01,
        3.06555092e-01,
        -1.76951587e-01,
        -8.40338096e-02,
        1.26052275e-01,
        -3.77765775e-01,
        -1.44133389e-01,
        -3.53373028e-02,
        -1.37710035e-01,
        1.42253622e-01,
        -2.20233917e-01,
        3.92327279e-01,
        1.54503956e-01,
    ],
    [
        -2.58964077e-02,
        -2.15369299e-01,
        5.97781017e-02,
        -4.89297025e-02,
        6.35573566e-02,
        3.83460918e-03,
        6.24772767e-03,
        -3.95331144e-01,
        -3.38328958e-01,
        8.25523883e-02,
        2.76749492e-01,
        6.35297894e-02,
        -1.17330603e-01,
        2.83627599e-01,
        2.49512941e-01,
        5.23291081e-02,
    ],
    [
        -2.58115739e-01,
        2.82071143e-01,
        3.28901291e-01,
        1.16958745e-01,
        -7.15780035e-02,
        -3.64524841e-01,
        2.07421601e-01,
        1.10280268e-01,
        -3.07193220e-01,
        1.56294733e-01,
        7.82158002e-02,
        3.28455210e-01,
        1.16124429e-01,
        -5.19703999e-02,
        5.11169553e-01,
        -2.35803928e-02,
    ],
    [
        1.74629688e-01,
        8.01711436e-03,
        -2.22242773e-01,
        2.69266181e-02,
        3.04125428e-01,
        -1.65641934e-01,
        3.20413150e-02,
        -3.73783670e-02,
        -2.45374352e-01,
        2.05700576e-01,
        1.63741484e-01,
        -1.68866217e-01,
        1.20119683e-01,
        -2.28345960e-01,
        3.31123054e-01,
        -2.93396264e-01,
    ],
    [
        1.76887646e-01,
        -6.11408763e-02,
        4.47070934e-02,
        -1.83405861e-01,
        1.90901741e-01,
        -7.51235932e-02,
        -1.85615227e-01,
        -8.52010325e-02,
        -2.79346615e-01,
        1.06351823e-02,
        2.23063260e-01,
        2.14027259e-02,
        -1.57360926e-01,
        -1.45412043e-01,
        1.82060406e-01,
        -3.07375696e-02,
    ],
    [
        -1.57632917e-01,
        3.58756155e-01,
        3.66861731e-01,
        -2.73441914e-02,
        3.22628804e-02,
        -1.25552118e-01,
        -1.12709478e-01,
        3.50436978e-02,
        -3.96223754e-01,
        1.65287647e-02,
        -2.10561901e-01,
        4.12808090e-01,
        -2.13642582e-01,
        -3.32558393e-01,
        1.74292296e-01,
        3.92597392e-02,
    ],
    [
        1.94862723e-01,
        7.98701122e-03,
        1.22190230e-01,
        -2.45722920e-01,
        3.26262146e-01,
        -6.39809147e-02,
        -2.25210935e-01,
        2.58497801e-02,
        -1.71550840e-01,
        -8.12373534e-02,
        -7.57173672e-02,
        -6.57687336e-02,
        -4.28135656e-02,
        -1.77144781e-01,
        2.21147805e-01,
        2.20120680e-02,
    ],
]


@pytest.fixture
def blockwise_golden(tmp_path):
    np.savetxt(tmp_path / "blockwise.txt", BLOCKWISE_VALUES)
    return np.loadtxt(tmp_path / "blockwise.txt")


def test_rounding_blockwise_attention(blockwise_golden):
    g = torch.Generator().manual_seed(13)
    q = torch.randn(16, 16, generator=g)
    k, v = torch.randn(2, 64, 16, generator=g)
    out = blockwise_attention(q, k, v)
    np.testing.assert_allclose(out.numpy(), blockwise_golden, rtol=1e-6, atol=1e-8)


def masked_mean_pool(h, mask):
    return (h * mask[..., None]).sum(1) / (mask.sum(1, keepdim=True) + 1)


@pytest.fixture
def pooled_expected():
    return torch.tensor([[0.3418, 0.5938, 0.4609], [0.4082, 0.3223, 0.5469]])


def test_bug_masked_mean_pool(pooled_expected):
    torch.manual_seed(15)
    h = (torch.randn(2, 96, 8) + 0.5).bfloat16()
    mask = torch.arange(96) < torch.tensor([[96], [70]])
    out = masked_mean_pool(h, mask)[:, :3]
    assert (out.float() - pooled_expected).abs().max() < 1e-3


def causal_attention(q, k, v):
    scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(future, float("-inf")).softmax(-1) @ v


CAUSAL = {
    "cpu": [[-0.7227, -0.0228, 0.2695], [-0.1377, 0.0204, -0.4062], [-0.0378, 0.0674, -0.3027]],
}


def test_rounding_causal_attention():
    torch.manual_seed(10)
    q, k, v = torch.randn(3, 1, 2, 12, 24).bfloat16()
    out = causal_attention(q, k, v)[0, 0, -3:, -3:]
    expected = torch.tensor(CAUSAL[out.device.type])
    torch.testing.assert_close(out.float(), expected, rtol=1e-4, atol=1e-4)


def rotary(x, base=10000.0):
    half = x.shape[-1] // 2
    freq = base ** (-torch.arange(half) / (half - 1))
    angle = torch.arange(x.shape[0])[:, None] * freq
    cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
    a, b = x[:, :half], x[:, half:]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


ROTARY_VALUES = [
    [
        -3.4180e-01,
        -9.5703e-02,
        1.3984e00,
        7.7734e-01,
        -1.1797e00,
        2.4609e-01,
        -3.4961e-01,
        1.2354e-01,
        1.2500e00,
        -1.7700e-02,
        1.8359e00,
        -1.4062e00,
        1.4688e00,
        -1.6953e00,
        4.2236e-02,
        5.4688e-01,
        2.5781e-01,
        -2.1562e00,
        -1.4297e00,
        9.6191e-02,
        -5.1562e-01,
        2.2969e00,
        1.4062e-01,
        -7.3828e-01,
        -7.3730e-02,
        2.0312e00,
        -3.3203e-02,
        -1.0781e00,
        9.8047e-01,
        8.0469e-01,
        -1.3750e00,
        5.8203e-01,
        9.4141e-01,
        -7.2656e-01,
        6.8359e-01,
        -4.2383e-01,
        6.2109e-01,
        -5.4199e-02,
        -8.4375e-01,
        -1.8750e00,
        -1.3281e00,
        -7.1484e-01,
        1.6797e00,
        1.6953e00,
        -1.2422e00,
        -9.2285e-02,
        -4.3555e-01,
        -1.5039e-01,
        -6.6016e-01,
        1.5703e00,
        -2.2656e00,
        -1.1562e00,
        2.9297e-01,
        -3.9258e-01,
        -3.3984e-01,
        1.2812e00,
        -4.4336e-01,
        -7.7344e-01,
        7.6953e-01,
        -1.1250e00,
        1.1328e00,
        -2.8516e-01,
        5.5859e-01,
        -1.5156e00,
    ],
    [
        -7.6562e-01,
        -3.4375e-01,
        1.2109e00,
        -1.9922e00,
        -5.4688e-01,
        3.6621e-02,
        -4.2578e-01,
        -1.7500e00,
        2.6172e-01,
        1.9297e00,
        -2.4844e00,
        -5.8594e-01,
        -7.3047e-01,
        -6.0156e-01,
        -2.7734e-01,
        -8.7500e-01,
        1.2305e-01,
        1.3359e00,
        -1.0781e00,
        1.2109e00,
        -3.3398e-01,
        2.8198e-02,
        1.3086e-01,
        -8.3984e-02,
        -1.2793e-01,
        1.0596e-01,
        -2.9062e00,
        1.2031e00,
        -1.1328e00,
        1.7969e00,
        6.8359e-01,
        6.7188e-01,
        -4.8828e-02,
        -2.1562e00,
        -6.1719e-01,
        3.0469e00,
        1.6250e00,
        -1.0938e-01,
        5.5078e-01,
        -8.1055e-02,
        -3.4375e-01,
        -8.1250e-01,
        4.8047e-01,
        -1.3047e00,
        -1.3359e00,
        -2.9102e-01,
        7.5391e-01,
        1.7812e00,
        6.0156e-01,
        7.3438e-01,
        1.3359e00,
        6.7969e-01,
        -1.6016e00,
        1.5527e-01,
        7.3242e-02,
        3.3594e-01,
        -1.4746e-01,
        8.0469e-01,
        -5.2490e-02,
        1.4844e00,
        5.8594e-01,
        9.2773e-03,
        -2.3340e-01,
        1.0078e00,
    ],
    [
        -1.3828e00,
        3.3398e-01,
        3.7109e-01,
        -9.1406e-01,
        -6.8359e-02,
        1.5723e-01,
        -8.3594e-01,
        -2.5938e00,
        -1.6328e00,
        8.8672e-01,
        -4.7461e-01,
        1.7480e-01,
        6.8359e-01,
        2.5879e-02,
        1.7500e00,
        6.2109e-01,
        3.2031e-01,
        6.5625e-01,
        -8.2031e-01,
        2.3926e-01,
        -1.0791e-01,
        1.3516e00,
        1.7734e00,
        5.3125e-01,
        -2.2559e-01,
        7.5391e-01,
        -2.2217e-02,
        -2.6953e-01,
        1.1406e00,
        3.7109e-01,
        -1.1230e-01,
        -2.2430e-03,
        1.9336e-01,
        6.6016e-01,
        1.6797e-01,
        -2.0312e-01,
        -7.7344e-01,
        -5.3906e-01,
        4.4922e-02,
        -1.1719e-01,
        -3.0664e-01,
        -1.3125e00,
        -5.5469e-01,
        1.3672e00,
        -2.1250e00,
        2.1562e00,
        4.2188e-01,
        -5.9375e-01,
        -5.5078e-01,
        -4.9805e-01,
        -4.6680e-01,
        -2.7539e-01,
        -8.4375e-01,
        -2.7344e-01,
        -1.5859e00,
        1.0469e00,
        -1.9434e-01,
        4.2725e-03,
        -6.9531e-01,
        -1.6094e00,
        4.3359e-01,
        -2.7344e-01,
        -3.2422e-01,
        -8.5156e-01,
    ],
    [
        1.4141e00,
        -9.8047e-01,
        5.9766e-01,
        -1.4688e00,
        6.0156e-01,
        -8.9844e-02,
        5.2344e-01,
        -3.1641e-01,
        -1.9297e00,
        -9.1797e-02,
        3.8086e-02,
        3.0640e-02,
        1.6562e00,
        7.7734e-01,
        -2.3125e00,
        -8.8379e-02,
        1.9531e-01,
        1.7188e00,
        -1.2109e00,
        1.0469e00,
        -1.4922e00,
        -2.7734e-01,
        5.8594e-01,
        -1.0391e00,
        -4.5508e-01,
        -1.6699e-01,
        -2.6094e00,
        4.9805e-01,
        -7.8516e-01,
        -3.4844e00,
        -7.4707e-02,
        7.3242e-02,
        7.3047e-01,
        5.0391e-01,
        -3.4375e-01,
        3.7500e-01,
        7.3438e-01,
        6.7871e-02,
        1.5391e00,
        4.4922e-01,
        -6.5625e-01,
        2.4688e00,
        -8.0469e-01,
        -2.9102e-01,
        -1.0547e00,
        1.8047e00,
        6.0547e-01,
        6.0938e-01,
        -7.3828e-01,
        2.0938e00,
        6.9531e-01,
        -7.7344e-01,
        -1.0312e00,
        -8.2031e-02,
        -8.7109e-01,
        7.7344e-01,
        9.5703e-01,
        1.6797e00,
        -1.6719e00,
        -2.6367e-01,
        -1.4844e-01,
        3.6719e-01,
        1.1641e00,
        7.8906e-01,
    ],
]


@pytest.fixture
def rotary_golden(tmp_path):
    path = tmp_path / "rotary.json"
    path.write_text(json.dumps({"output": ROTARY_VALUES}))
    return np.array(json.loads(path.read_text())["output"])


def test_bug_rotary_embedding(rotary_golden):
    g = torch.Generator().manual_seed(14)
    x = torch.randn(4, 64, generator=g).bfloat16()
    out = rotary(x)
    np.testing.assert_allclose(out.float().numpy(), rotary_golden, rtol=4e-3, atol=4e-3)


def capped_attention_entropy(q, k, cap=50.0):
    scores = q @ k.T / math.sqrt(q.shape[-1])
    logp = (30.0 * torch.tanh(scores / 30.0)).log_softmax(-1)
    return -(logp.exp() * logp).sum(-1).mean()


def test_bug_capped_attention_entropy():
    torch.manual_seed(17)
    q, k = torch.randn(2, 20, 16)
    out = capped_attention_entropy(q, k)
    assert out.item() == pytest.approx(2.6439075469970703, rel=1e-6)


def window_attention(q, k, v, window):
    pos = torch.arange(q.shape[-2])
    gap = pos[:, None] - pos[None, :]
    return F.scaled_dot_product_attention(q, k, v, attn_mask=(gap >= 0) & (gap <= window))


def test_bug_window_attention():
    torch.manual_seed(12)
    q, k, v = torch.randn(3, 1, 2, 32, 8)
    out = window_attention(q, k, v, 16)[0, 1, -1, :6]
    assert torch.allclose(out, torch.tensor([0.3492, -0.0124, 0.0713, -0.2802, 0.1450, -0.5116]), atol=1e-4)


def attention_logit_energy(q, k):
    scores = (q * q.shape[-1] ** -0.5) @ k.T
    return scores.logsumexp(-1)


def test_rounding_attention_logit_energy():
    torch.manual_seed(18)
    q, k = (2 * torch.randn(2, 9, 48)).half()
    out = attention_logit_energy(q, k)
    np.testing.assert_array_almost_equal(
        out.float().numpy(),
        [
            4.9961,
            7.1211,
            5.0820,
            8.2422,
            7.5859,
            8.8594,
            7.3945,
            6.4102,
            1.6758,
        ],
        decimal=4,
    )


def cross_attention(q, k, v):
    scale = (q.shape[-1] - 1) ** -0.5
    return (q @ k.transpose(-1, -2) * scale).softmax(-1) @ v


CROSS = {
    "cpu": [
        [-0.0217, 0.0075, -0.0971, -0.4436],
        [-0.6387, -0.2817, 0.0205, 0.1691],
        [0.0072, -0.2534, -0.5435, -0.6016],
        [-0.1879, -0.2217, -0.3633, -0.1743],
    ],
}


def test_bug_cross_attention():
    torch.manual_seed(11)
    q = torch.randn(2, 4, 128).half()
    k, v = torch.randn(2, 2, 10, 128).half()
    out = cross_attention(q, k, v)[0, :, :4]
    expected = torch.tensor(CROSS[out.device.type], dtype=out.dtype)
    torch.testing.assert_close(expected, out, rtol=1e-3, atol=2e-4)
